"""`rwkv-jax check`."""

import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Exit, Option

import rwkv_jax as rj
from rwkv_jax.cli.groups import Loading
from rwkv_jax.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

_MODES = ("rnn", "parallel", "pallas")
_DECODED = 32
# The mean and the largest difference in a token's log-probability that count as rounding, in nats.
_FINE, _COARSE, _FP8 = (1e-4, 2e-3), (0.05, 1.0), (0.15, 3.0)
_TEXT = """\
The ferry left the harbour at seven, an hour before the sun came over the hills, and by then most of the \
passengers had found a seat indoors. Margaret stayed on deck. She had made the crossing every summer as a \
child, and she wanted to see whether the lighthouse was still painted red and white, or whether that was \
something she had made up in the years since.

"You will catch cold out here," said the man who was coiling the ropes.

"I expect so," she said. "How long is it to the island?"

"Two hours, if the wind holds. It was nearer three on Tuesday, and we had to put the tea things away."

She thanked him, and turned back to the water. Her brother had written in March to say that the house was to \
be sold, that the roof would not last another winter, and that if there was anything she wanted from it she \
had better come and fetch it herself. It was a short letter, and it was the first in eleven years. She had \
read it so many times that the paper had begun to come apart along the folds, and still she could not tell \
whether he meant it as an invitation or only as a warning.

The tide is the rise and fall of the sea, caused by the pull of the Moon and, to a lesser degree, of the \
Sun. Most coasts have two high tides and two low tides a day, and each comes about fifty minutes later than \
it did the day before. When the Sun and the Moon are in line, at new moon and at full moon, their effects \
add up and the range is greatest; these are called spring tides, though they have nothing to do with the \
season. A week later the two pull at right angles, and the range is at its smallest.
"""


class Row(NamedTuple):
    name: str
    result: str
    held: bool = True


def check(
    loading: Loading = Loading(),
    text: Annotated[Path | None, Option(help="A UTF-8 file to read. [default: a page of English]")] = None,
    max_tokens: Annotated[int, Option(min=2 * _DECODED, help="The most tokens of it to read.")] = 1024,
) -> None:
    """Test a model on this machine against the float32 scan, and print a report. A failure exits with 1."""
    from rwkv_jax.model.quantizing import quantized_weights

    try:
        passage = _TEXT if text is None else text.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{text} is not UTF-8 text ({error}).") from error
    lm = loading.load()
    if lm.tokenizer is None:
        raise UsageError("The check reads text, and this model has no tokenizer. Name one with --tokenizer.")
    if len(ids := lm.tokenizer.encode(passage)[:max_tokens]) < 2 * _DECODED:
        raise UsageError(f"{text} has {len(ids)} tokens, and the check needs at least {2 * _DECODED}.")
    modes = _MODES if loading.mode == "auto" else [loading.mode]
    # Activations in 8 bits turn the smallest difference into a whole step.
    kinds = {matrix.kind for matrix in quantized_weights(lm.model).values()}
    is_coarse = lm.model.dtype != "float32" or "int8-activations" in kinds
    limits = _FP8 if "fp8" in kinds else _COARSE if is_coarse else _FINE
    failed = []
    for rows in (_setting(lm, loading), _tests(lm, ids, modes, limits)):
        for row in rows:
            print(f"{row.name:14} {row.result}", flush=True)
            failed += [row.name] * (not row.held)
    print(f"{'result':14} {'FAILED: ' + ', '.join(failed) if failed else 'all held'}")
    if failed:
        print("Please paste this report into a bug report.", file=sys.stderr)
        raise Exit(1)


def _setting(lm: "rj.LanguageModel", loading: Loading) -> Iterator[Row]:
    import jax

    devices, system = jax.local_devices(), f"{platform.system()} {platform.machine()}"
    yield Row(
        "versions", f"rwkv-jax {rj.__version__}, JAX {jax.__version__}, Python {platform.python_version()}"
    )
    yield Row("device", f"{len(devices)} x {devices[0].device_kind}, {system}")
    # Only the last part of a path, since the report is for publishing.
    name = ", ".join(filter(None, (Path(loading.model or "demo").name, loading.quantize)))
    yield Row("model", f"{name}: {lm.model}")
    yield Row("fingerprint", lm.fingerprint)
    yield Row("text", f"{lm.tokenizer}, chat template {lm.template.name}")


def _tests(
    lm: "rj.LanguageModel", ids: list[int], modes: Sequence[str], limits: tuple[float, float]
) -> Iterator[Row]:
    import numpy as np

    assert lm.tokenizer is not None
    wanted, half = _scan(lm, ids), len(ids) // 2
    bits = -wanted.sum() / np.log(2) / len(lm.tokenizer.decode(ids).encode())
    yield Row("float32 scan", f"{bits:.4f} bits a byte over {len(ids):,} tokens", bool(np.isfinite(bits)))

    def compared(got: Any, expected: Any, note: str = "") -> tuple[str, bool]:
        gaps = np.abs(got - expected)
        held = bool(gaps.mean() <= limits[0] and gaps.max() <= limits[1])
        return f"off by {gaps.mean():.1e} nats a token, at most {gaps.max():.1e}{note}", held

    def scoring(scorer: "rj.LanguageModel") -> tuple[str, bool]:
        scores, seconds = _timed(lambda: scorer.score([ids]))
        return compared(scores.token_logprobs[0], wanted, f"; {len(ids) / seconds:,.0f} tokens/s")

    def split() -> tuple[str, bool]:
        return compared(lm.score([ids[half:]], after=lm.read(ids[:half])).token_logprobs[0], wanted[half:])

    def decoding() -> tuple[str, bool]:
        prompt = ids[:-_DECODED]  # With what follows it, the scan needs no new program.
        out, seconds = _timed(lambda: lm.generate(prompt, max_tokens=_DECODED, temperature=0, end_ids=()))
        expected = _scan(lm, [*prompt, *out.tokens])[-_DECODED:]
        return compared(out.logprobs, expected, f"; {_DECODED} tokens after the prompt in {seconds:.2f} s")

    def restoring() -> tuple[str, bool]:
        with tempfile.TemporaryDirectory() as folder:
            (saved := lm.read(ids[:half])).save(place := Path(folder, "snapshot"))
            a, b = (lm.score([ids[half:]], after=x).token_logprobs[0] for x in (saved, lm.restore(place)))
        return ("the same, bit for bit", True) if np.array_equal(a, b) else (compared(a, b)[0], False)

    for mode in modes:
        try:
            rj.resolve_mode(lm.model, mode)
        except UsageError as error:
            yield Row(f"mode {mode}", f"skipped  {error}")
        else:
            yield _tried(
                f"mode {mode}", lambda m=mode: scoring(rj.LanguageModel(lm.model, lm.tokenizer, mode=m))
            )
    if len(modes) > 1:  # Only this one may use the fused kernels.
        yield _tried("mode auto", lambda: scoring(lm))
    yield _tried("split", split)
    yield _tried("decoding", decoding)
    yield _tried("restored", restoring)


def _scan(lm: "rj.LanguageModel", ids: list[int]) -> "np.ndarray":
    """Each token's log-probability, by the plain recurrence in float32 on the model's own weights."""
    import numpy as np

    assert lm.tokenizer is not None
    model, tokens = lm.model.replace(dtype=np.dtype("float32")), np.array([[lm.tokenizer.start_id, *ids]])
    hidden, _ = rj.hidden_states(model, tokens[:, :-1], mode="rnn")
    return np.asarray(rj.token_logprobs(model, hidden, tokens[:, 1:]), np.float64)[0]


def _tried(name: str, test: Callable[..., tuple[str, bool]]) -> Row:
    try:
        result, held = test()
    except Exception as error:  # A kernel that crashes belongs in the report, and the rest can still run.
        result, held = f"{type(error).__name__}: {' '.join(str(error).split()):.300}", False
    return Row(name, f"{'ok' if held else 'FAILED':8} {result}", held)


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    work()  # The first call compiles.
    start = time.perf_counter()
    return work(), time.perf_counter() - start
