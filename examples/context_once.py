"""Read a context once and answer many questions, timed against reading it for each.

python examples/context_once.py rwkv7-world-0.1b
"""

import argparse
import sys
import time
from collections.abc import Callable

import rwkv_jax as rj

ITEMS = ("rope", "candles", "flour", "nails", "tea", "ink", "soap", "maps")
TOWNS = ("Ashby", "Brill", "Crewe", "Dent", "Ely", "Frome", "Goole", "Hythe")


def main() -> None:
    parser = argparse.ArgumentParser(description="Read a context once, and answer many questions.")
    parser.add_argument("model", help="a file, a folder, a hub repo or an alias")
    parser.add_argument("--days", type=int, default=100, help="the length of the context, in ledger entries")
    args = parser.parse_args()

    # In bfloat16, rounding alone can change a greedy answer.
    lm = rj.load(args.model, dtype="float32")
    context, questions = ledger(args.days)

    def answer(question: str, after: rj.Snapshot) -> rj.Generation:
        return lm.generate(question, after=after, max_tokens=12, temperature=0, stop="\n")

    def read_once() -> list[rj.Generation]:
        snapshot = lm.read(context)
        return [answer(question, snapshot) for question in questions]

    def read_each_time() -> list[rj.Generation]:
        # Tokenised apart, as above: a token could otherwise span the join.
        prompts = [lm.tokenizer.encode(context) + lm.tokenizer.encode(question) for question in questions]
        return [lm.generate(prompt, max_tokens=12, temperature=0, stop="\n") for prompt in prompts]

    once, seconds_once = timed(read_once)
    each, seconds_each = timed(read_each_time)
    for item, result in zip(ITEMS, once, strict=True):
        print(f"{item:8} {result.text!r}")
    print(f"{len(questions)} questions on a context of {len(lm.tokenizer.encode(context))} tokens")
    print(f"Reading it once:      {seconds_once:.2f} s")
    print(f"Reading it each time: {seconds_each:.2f} s ({seconds_each / seconds_once:.1f} times as long)")
    if [list(result.tokens) for result in once] != [list(result.tokens) for result in each]:
        sys.exit("The answers differ.")
    print("The answers agree.")


def ledger(days: int) -> tuple[str, list[str]]:
    """A context, and questions about it."""
    entries = (f"On day {n}, a cart took {ITEMS[n % 8]} to {TOWNS[n % 8]}." for n in range(1, days + 1))
    return " ".join(entries), [f"\n\nQuestion: Where did the {item} go?\n\nAnswer:" for item in ITEMS]


def timed(work: Callable[[], list[rj.Generation]]) -> tuple[list[rj.Generation], float]:
    work()  # The first run compiles.
    begun = time.perf_counter()
    return work(), time.perf_counter() - begun


if __name__ == "__main__":
    main()
