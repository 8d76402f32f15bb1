"""Requests that touch the same named thing run in the order in which they came. Others do not wait."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable, Iterable


class NamedLocks:
    def __init__(self) -> None:
        self._last: dict[Hashable, asyncio.Future[None]] = {}

    @contextlib.asynccontextmanager
    async def hold(self, names: Iterable[Hashable]) -> AsyncIterator[None]:
        """A request joins the line for all its names at once, so two can never wait for each other."""
        names, over = set(names), asyncio.get_running_loop().create_future()
        earlier = asyncio.gather(*{self._last[name] for name in names if name in self._last})
        self._last.update(dict.fromkeys(names, over))

        def leave(_: object) -> None:
            over.set_result(None)
            for name in names:
                if self._last.get(name) is over:
                    del self._last[name]

        try:
            await asyncio.shield(earlier)
            yield
        finally:
            # One that gives up while it waits must not let those behind it jump the line.
            earlier.add_done_callback(leave)
