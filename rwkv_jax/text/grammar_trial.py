"""Compiling a grammar in a process of its own first, which can be ended if it passes its budget.

That process runs this file as a script, and starts quickly since it imports only llguidance.
"""

import sys
import threading

MOST_SECONDS, MOST_MB = 5, 1024


def past_budget(definition: str, stack: int) -> str | None:
    """The budget that compiling `definition` passes, if any. `stack` is the bytes of stack to give it."""
    import contextlib
    import subprocess

    import psutil

    command = [sys.executable, "-P", __file__, str(stack)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet) as child:
        try:
            with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError):
                assert child.stdin
                process = psutil.Process(child.pid)
                with child.stdin:
                    child.stdin.write(definition.encode())
                while child.poll() is None:
                    if sum(process.cpu_times()[:2]) > MOST_SECONDS:
                        return f"{MOST_SECONDS} s"
                    if process.memory_info().rss > MOST_MB * 2**20:
                        return f"{MOST_MB:,} MB"
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(0.02)
        finally:
            child.kill()
    return None


if __name__ == "__main__":
    import llguidance

    threading.stack_size(int(sys.argv[1]))
    given = sys.stdin.buffer.read().decode()
    # `validate_grammar` leaves out the lexer, which is where the cost is.
    threading.Thread(target=llguidance.LLMatcher, args=[llguidance.LLTokenizer("byte"), given]).start()
