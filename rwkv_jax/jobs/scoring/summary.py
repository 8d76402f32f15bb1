"""A job's totals."""

import dataclasses

from rwkv_jax.data.writers import Rows
from rwkv_jax.tasks.score.scores import bits_per_byte, perplexity


def totals_of(rows: Rows) -> dict[str, float]:
    """The totals of a `Summary` for these rows of an output."""
    sums = {name: sum(row[name] or 0 for row in rows) for name in ("n_tokens", "n_bytes", "logprob")}
    return {"rows": len(rows), "failed": sum(row["error"] is not None for row in rows), **sums}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """What `lm.score_files` returns: the whole job's totals.

    `rows` counts the `failed` ones too. This run found `resumed_rows` written, and read `tokens_read` more.
    """

    rows: int = 0
    failed: int = 0
    n_tokens: int = 0
    n_bytes: int = 0
    logprob: float = 0.0
    mode: str
    dtype: str
    resumed_rows: int
    tokens_read: int
    seconds: float

    @property
    def perplexity(self) -> float:
        return perplexity(self.logprob, self.n_tokens)

    @property
    def bits_per_byte(self) -> float:
        return bits_per_byte(self.logprob, self.n_tokens, self.n_bytes)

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
