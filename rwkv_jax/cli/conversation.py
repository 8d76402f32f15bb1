"""The loop of `rwkv-jax chat`."""

import collections
import contextlib
import os
import re
import select
import sys
import time
from pathlib import Path
from typing import Any

import jax

from rwkv_jax.cli.replies import show, show_stream
from rwkv_jax.errors import RWKVError, UsageError
from rwkv_jax.lm import LanguageModel
from rwkv_jax.model.state import init_state
from rwkv_jax.snapshots.snapshot import Snapshot

_HELP = r"""\reset      Start again.
\undo       Take back the last turn, reset or load.
\save PATH  Save the conversation as a snapshot.
\load PATH  Go on from a snapshot.
\help       Show this.
\exit       Leave, as the end of input (Ctrl-D) does.
Ctrl-C stops a reply. To send a line that begins with a backslash, double it."""
_COMMAND = re.compile(r"\\([a-z]+)(?:\s+(.*))?", re.IGNORECASE)
_UNDO_STEPS, _UNDO_BYTES = 100, 256 << 20
_PASTE_SECONDS = 0.05


class Conversation:
    """The whole conversation is one snapshot, so to undo, save or reset it is to keep or swap a value."""

    def __init__(
        self,
        lm: LanguageModel,
        start: Snapshot | None,
        system: str | None,
        seed: int | None,
        options: dict[str, Any],
    ) -> None:
        self._lm, self._start, self._system, self._seed, self._options = lm, start, system, seed, options
        self._now = start
        self._replies = 0
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(init_state(lm.model, 1)))
        self._earlier: collections.deque[Snapshot | None] = collections.deque(
            maxlen=min(max(_UNDO_BYTES // size, 1), _UNDO_STEPS)
        )

    def run(self) -> None:
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (Importing it gives `input` line editing and a history.)
            _note(r"\help lists the commands.")
        while True:
            try:
                self._take(_read_message().strip())
            except EOFError:
                show("\n")
                return
            except KeyboardInterrupt:
                show("\n")
            except (RWKVError, OSError) as error:
                if isinstance(error, BrokenPipeError):
                    raise
                _note(f"Error: {error}")

    def _take(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            self._obey(command[1].lower(), command[2])
        elif line:
            self._answer(line[1:] if line.startswith("\\\\") else line)

    def _obey(self, name: str, path: str | None) -> None:
        match name, path:
            case "exit", None:
                raise SystemExit
            case "help", None:
                _note(_HELP)
            case "reset", None:
                self._move_to(self._start)
                self._replies = 0
                _note("Started again.")
            case "undo", None:
                if not self._earlier:
                    raise UsageError("There is nothing more to undo.")
                self._now = self._earlier.pop()
                _note("Undone.")
            case "save", str(path):
                if self._now is None:
                    raise UsageError("Nothing has been said, so there is nothing to save.")
                self._now.save(_as_path(path))
                _note(f"Saved {self._now.n_tokens} tokens to {path}.")
            case "load", str(path):
                self._move_to(loaded := self._lm.restore(_as_path(path)))
                _note(f"Loaded {loaded.n_tokens} tokens from {path}.")
            case (("save" | "load"), None):
                raise UsageError(f"\\{name} needs a path, as in \\{name} my-chat.")
            case _:
                raise UsageError(f"That is none of the commands:\n{_HELP}")

    def _answer(self, text: str) -> None:
        messages = [{"role": "user", "content": text}]
        if self._system and self._now is self._start:
            messages.insert(0, {"role": "system", "content": self._system})
        # Each reply has a seed of its own, so that asking again after \undo gives another.
        seed = None if self._seed is None else self._seed + self._replies
        self._replies += 1
        stream = self._lm.chat(messages, after=self._now, seed=seed, stream=True, **self._options)
        show("Assistant: ")
        result, interrupted = show_stream(stream)
        self._move_to(result.snapshot)
        show("\n\n")
        if result.finish_reason == "length" and not interrupted:
            _note("The reply was cut at --max-tokens.")
        elif not (result.text or interrupted):
            _note("The model ended its turn without a word.")

    def _move_to(self, snapshot: Snapshot | None) -> None:
        self._earlier.append(self._now)
        self._now = snapshot


def _read_message() -> str:
    """At a terminal, lines that arrive together were pasted, and are one message."""
    lines = [input("User: ")]
    with contextlib.suppress(EOFError):
        while sys.stdin.isatty() and not _COMMAND.fullmatch(lines[0].strip()) and _is_more_typed():
            lines.append(input())
    return "\n".join(lines)


def _is_more_typed() -> bool:
    if sys.platform == "win32":
        import msvcrt

        time.sleep(_PASTE_SECONDS)
        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])


def _as_path(text: str) -> Path:
    """As a shell would take it, though quotes are optional."""
    quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "'\""
    return Path(os.path.expanduser(text[1:-1] if quoted else text))  # noqa: PTH111 (Path's can raise.)


def _note(message: str) -> None:
    print(message, file=sys.stderr)
