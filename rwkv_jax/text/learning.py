"""Learning a sentencepiece tokenizer that gives back any text exactly."""

import io
from collections.abc import Iterable

from rwkv_jax.errors import TokenizerError

_PIECE_CHARACTERS, _PIECES_SAMPLED = 1000, 30_000


def learn_sentencepiece(texts: Iterable[str], vocab_size: int) -> bytes:
    """A model of at most `vocab_size` ids, from a sample of the texts. Id 0 starts and ends a document."""
    import sentencepiece

    failures: list[BaseException] = []

    def pieces() -> Iterable[str]:
        try:
            for text in texts:
                yield from (text[i : i + _PIECE_CHARACTERS] for i in range(0, len(text), _PIECE_CHARACTERS))
        except BaseException as error:  # The library would replace it with one of its own.
            failures.append(error)
            raise

    sentencepiece.set_random_generator_seed(0)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=pieces(),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            input_sentence_size=_PIECES_SAMPLED,
            # Nothing is rewritten, added or dropped, and what has no piece is spelled in bytes.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            byte_fallback=True,
            allow_whitespace_only_pieces=True,
            eos_id=0,
            unk_id=1,
            bos_id=-1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise (
            failures[0]
            if failures
            else TokenizerError(
                f"Cannot learn a tokenizer of {vocab_size} ids ({error}). It needs text, and room for "
                "256 bytes and the text's common characters."
            )
        ) from None
    return model.getvalue()
