"""Shows generated text as it comes."""

import contextlib
import io
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rwkv_jax.tasks.generate.results import Generation
    from rwkv_jax.tasks.generate.streams import Stream

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
# A terminal obeys control characters, so it is shown their escapes. A carriage return is only dropped.
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {ord("\r"): ""}


def tolerate_any_text() -> None:
    """Neither invalid input nor a character that the output's encoding lacks should end a command."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def show(text: str) -> None:
    print(text.translate(_VISIBLE) if sys.stdout.isatty() else text, end="", flush=True)


def show_stream(stream: "Stream") -> tuple["Generation", bool]:
    """Show a stream until it ends or Ctrl-C closes it. Returns its result, and whether Ctrl-C did."""
    shown, has_thought = 0, False
    with _deferred_interrupts() as interrupts:
        for piece in stream.thoughts():
            show(piece if has_thought else f"<think>{piece}")
            has_thought = True
            if interrupts:
                break
        show("</think>\n" * has_thought)
        for piece in () if interrupts else stream:
            show(piece)
            shown += len(piece)
            if interrupts:
                break
        stream.close()
        # Closing gives up what was held in case it began a stop string, and the state has read that too.
        assert stream.result is not None
        show((stream.result.text or "")[shown:])
    return stream.result, bool(interrupts)


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """Only note the first Ctrl-C, since an exception in the middle of a step would lose the state."""
    interrupts: list[int] = []

    def note(number: int, _: Any) -> None:
        if interrupts:
            raise KeyboardInterrupt
        interrupts.append(number)

    earlier = signal.signal(signal.SIGINT, note)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, earlier)
