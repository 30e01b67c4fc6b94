"""The keys and values of a chain. Each row starts at its first real token, without the padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._decoder import Decoder


class KvCache:
    """A layer with a window keeps only that many positions, in a ring."""

    def __init__(
        self, decoder: Decoder, windows: Sequence[int | None], batch: int, capacity: int
    ) -> None:
        self._windows, device = windows, decoder.device
        self._rows = torch.arange(batch, device=device)[:, None]
        self._padding = torch.zeros_like(self._rows)
        self._places: dict[tuple[int, int, int], Tensor] = {}
        shapes = ((2, batch, 0, x.attention.kv_heads, x.attention.head_size) for x in decoder.heads)
        # Keys and values, each [batch, slots, heads, size]. In memory, heads come before slots.
        self.layers = [torch.empty(shape, dtype=decoder.dtype, device=device) for shape in shapes]
        self.grow(capacity)

    def grow(self, capacity: int) -> None:
        """A layer at a time, so that the old memory and the new are not both held in full."""
        self.tables: dict[int, Tensor] = {}  # by the slots of a ring
        for index, (old, window) in enumerate(zip(self.layers, self._windows, strict=True)):
            _, batch, held, heads, size = old.shape
            slots = min(capacity, window or capacity)
            if slots > held:
                self.layers[index] = old.new_empty(2, batch, heads, slots, size).transpose(2, 3)
                self.layers[index][:, :, :held] = old
            if slots < capacity and slots not in self.tables:
                # Every page of a row is the same one.
                self.tables[slots] = self._rows.int().repeat(1, -(-capacity // slots))

    def restart(self, padding: Tensor) -> None:
        self._padding, self._places = padding[:, None], {}

    def _slots(self, index: int, start: int, end: int) -> Tensor:
        """Padding falls on slots that are written again before they are read."""
        key = (start, end, self.layers[index].shape[2])
        if key not in self._places:
            positions = torch.arange(start, end, device=self._rows.device)
            self._places[key] = (positions - self._padding) % key[2]
        return self._places[key]

    def write(self, index: int, end: int, keys: Tensor, values: Tensor) -> None:
        """They are [batch, positions, heads, size], and reach up to `end`."""
        count = min(keys.shape[1], self.layers[index].shape[2])
        slots = self._slots(index, end - count, end)
        for cache, new in zip(self.layers[index].unbind(), (keys, values), strict=True):
            cache[self._rows, slots] = new[:, -count:]

    def read(self, index: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        """As transformers has them: [batch, heads, positions, size], with zeros for the padding."""
        both = self.layers[index][:, self._rows, self._slots(index, start, end)]
        is_padding = torch.arange(start, end, device=both.device) < self._padding
        keys, values = both.masked_fill_(is_padding[..., None, None], 0).transpose(2, 3).unbind()
        return keys, values
