"""What each kind of quantisation costs: bits a byte, and how well it keeps the order of documents.

    python benchmarks/quantisation.py TEXTS.parquet [--model MODEL]

The documents are the paragraphs of the column `text`. The plain model in float32 is the reference.
"""

import argparse
import json

import numpy as np
import pyarrow.parquet as pq

import rwkv_jax as rj
from rwkv_jax.model.quantizing import KINDS

SHORTEST = 100  # Characters. Below this, a paragraph is mostly a heading or a word of dialogue.


def ranks(bits: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(bits))


def best_tenth(bits: np.ndarray) -> set[int]:
    return set(np.argsort(bits)[: len(bits) // 10].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts")
    parser.add_argument("--model", default="demo")
    arguments = parser.parse_args()
    texts = pq.read_table(arguments.texts)["text"].to_pylist()
    documents = [part for text in texts for part in text.split("\n\n") if len(part) >= SHORTEST]
    sizes, plain = [len(document.encode()) for document in documents], None
    for kind in (None, *KINDS):
        bits = rj.load(arguments.model, dtype="float32", quantize=kind).score(documents).bits_per_byte
        plain = bits if plain is None else plain
        figures = {
            "documents": len(documents),
            "bits_per_byte": round(float(np.average(bits, weights=sizes)), 4),
            "rank_correlation": round(float(np.corrcoef(ranks(bits), ranks(plain))[0, 1]), 5),
            "best_tenth_kept": round(len(best_tenth(bits) & best_tenth(plain)) / len(best_tenth(plain)), 3),
        }
        print(kind, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
