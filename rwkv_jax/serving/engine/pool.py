"""Which job has which slots. The batch moves between a few sizes, so a lone user pays for one row."""

from collections.abc import Sequence

from rwkv_jax import devices
from rwkv_jax.model.model import Model
from rwkv_jax.serving.engine.jobs import Decoding
from rwkv_jax.serving.engine.lanes import Lanes, Orders, Rows

# Below this, a smaller batch saves an accelerator too little to be worth compiling.
_SMALLEST_ON_ACCELERATOR = 64


class Pool:
    def __init__(self, model: Model, mode: str, slots: int, blank: Rows) -> None:
        self._model, self._mode, self._blank = model, mode, blank
        self.sizes = [slots]
        while self.sizes[0] > (1 if devices.on_cpu() else _SMALLEST_ON_ACCELERATOR):
            self.sizes.insert(0, max(self.sizes[0] // 4, 1))
        self.reset()

    def reset(self, size: int | None = None) -> None:
        self.seats: dict[Decoding, list[int]] = {}
        self.lanes = Lanes(self._model, self._mode, size or self.sizes[0], self._blank)
        self._free = list(range(self.lanes.size))

    def warm_up(self, size: int) -> None:
        """Compile for a size. No job may be seated."""
        self.reset(size)
        orders = Orders(size)
        orders.wants_top = True
        self.lanes.step(orders)
        self.lanes.put(0, self.lanes.take(0))
        self.lanes.logits(0)

    def seat(self, job: Decoding, rows: Sequence[Rows]) -> None:
        if len(rows) > len(self._free):
            self._resize(self.lanes.size - len(self._free) + len(rows))
        self.seats[job] = [self._free.pop() for _ in rows]
        for row, one in zip(self.seats[job], rows, strict=True):
            self.lanes.put(row, one)

    def unseat(self, job: Decoding) -> None:
        self._free += self.seats.pop(job, ())

    def shrink(self, needed: int) -> None:
        if any(needed <= size < self.lanes.size for size in self.sizes):
            self._resize(needed)

    def _resize(self, needed: int) -> None:
        old, seats = self.lanes, self.seats
        self.reset(next(size for size in self.sizes if size >= needed))
        for job, rows in seats.items():
            self.seat(job, [old.take(row) for row in rows])
