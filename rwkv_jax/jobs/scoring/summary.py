"""A job's totals."""

import dataclasses

from rwkv_jax.tasks.score.documents import Document
from rwkv_jax.tasks.score.scores import bits_per_byte, perplexity


@dataclasses.dataclass(frozen=True)
class Totals:
    """`rows` counts the failed ones too; the rest is over those that were scored."""

    rows: int = 0
    failed: int = 0
    n_tokens: int = 0
    n_bytes: int = 0
    logprob: float = 0.0

    @property
    def perplexity(self) -> float:
        return perplexity(self.logprob, self.n_tokens)

    @property
    def bits_per_byte(self) -> float:
        return bits_per_byte(self.logprob, self.n_tokens, self.n_bytes)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(getattr(self, f.name) + getattr(other, f.name) for f in dataclasses.fields(Totals)))

    def plus(self, documents: list[Document]) -> "Totals":
        scored = [document for document in documents if document.error is None]
        return Totals(
            self.rows + len(documents),
            self.failed + len(documents) - len(scored),
            self.n_tokens + sum(document.n_tokens for document in scored),
            self.n_bytes + sum(document.n_bytes for document in scored),
            self.logprob + sum(document.tally.logprob for document in scored),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary(Totals):
    """What `lm.score_files` returns: the whole job's totals.

    `rows` counts the `failed` ones too. This run found `resumed_rows` written, and read `tokens_read` more.
    """

    mode: str
    dtype: str
    resumed_rows: int
    tokens_read: int
    seconds: float

    def __str__(self) -> str:
        lines = [
            f"{self.rows:,} rows ({self.failed:,} failed), {self.n_tokens:,} tokens, {self.n_bytes:,} bytes",
            f"log-probability {self.logprob:,.2f}, perplexity {self.perplexity:.4f}, "
            f"{self.bits_per_byte:.4f} bits a byte",
        ]
        how = f"mode {self.mode}, {self.dtype}"
        if self.rows and self.resumed_rows == self.rows:
            return "\n".join([*lines, f"{how}; already finished, so nothing was done"])
        resumed = f", after resuming at row {self.resumed_rows:,}" if self.resumed_rows else ""
        rate = self.tokens_read / max(self.seconds, 1e-9)
        return "\n".join([*lines, f"{how}; {self.seconds:.1f} s at {rate:,.0f} tokens/s{resumed}"])
