"""Progress bars. They show in a terminal or a notebook, once the work has taken a second."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm


def bytes_bar(label: str, total: int) -> tqdm:
    return _bar(desc=label, total=total, unit="B", unit_scale=True)


class TokenBar:
    """Tokens a second and, where the share that is done is known, the time left."""

    def __init__(self, label: str, *, done: float | None = 0.0, unit: str = "tokens") -> None:
        self._unit = unit
        share = "" if done is None else "{percentage:3.0f}%|{bar}| {remaining} left, "
        layout = "{desc}: " + share + "{elapsed} so far{postfix}"
        self._bar = _bar(desc=label, total=1.0, initial=done or 0.0, bar_format=layout, miniters=0)
        self._first: tuple[float, int] | None = None

    def __enter__(self) -> "TokenBar":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, done: float, tokens: int, note: str = "") -> None:
        """`tokens` is the count so far. The rate is taken from the first of them, so without compiling."""
        now = time.monotonic()
        if self._first is not None and now > self._first[0]:
            rate = (tokens - self._first[1]) / (now - self._first[0])
            self._bar.set_postfix_str(f"{rate:,.0f} {self._unit}/s{note and ', '}{note}", refresh=False)
        elif tokens:
            self._first = now, tokens
        self._bar.update(min(done, 1.0) - self._bar.n)


@contextlib.contextmanager
def notice(text: str) -> Iterator[None]:
    """Show `text` and the time so far, during work that cannot say how far it is."""
    bar, over = _bar(desc=text, bar_format="{desc}: {elapsed} so far", miniters=0), threading.Event()

    def tick() -> None:
        while not over.wait(0.5):
            bar.update(0)

    ticking = threading.Thread(target=tick, name="rwkv-jax notice", daemon=True)
    ticking.start()
    try:
        yield
    finally:
        over.set()
        ticking.join()
        bar.close()


def _bar(**settings: Any) -> tqdm:
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    # Bars share one line: a notebook cannot move the cursor up to an earlier one.
    return tqdm(disable=not watched, delay=1, position=0, leave=False, dynamic_ncols=True, **settings)
