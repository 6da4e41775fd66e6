"""How the ranks of a survey talk. All of it is built on one operation, a sum over the ranks."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class Channel(NamedTuple):
    """Some ranks, and a way to add up a tensor over them."""

    ranks: Sequence[int]  # their global ranks, in ascending order
    row: int  # this rank's index in `ranks`
    all_reduce: Callable[[torch.Tensor], object]  # sums a CPU tensor over them, in place

    def sum(self, values: NDArray[Any]) -> None:
        """Replace `values` with their sum over the ranks."""
        if len(self.ranks) > 1 and values.size:
            self.all_reduce(torch.from_numpy(values))

    def rows(self, values: Sequence[float]) -> Floats:
        """A table with every rank's `values` as one row. All must give equally many."""
        table = np.zeros((len(self.ranks), len(values)))
        table[self.row] = values
        self.sum(table)
        return table

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, as it comes back from JSON. It takes two sums."""
        own = np.frombuffer(json.dumps(value).encode(), np.uint8)
        ends = self.rows([len(own)])[:, 0].astype(np.intp).cumsum()
        text = np.zeros(ends[-1], np.uint8)
        text[ends[self.row] - len(own) : ends[self.row]] = own
        self.sum(text)
        return [json.loads(part.tobytes()) for part in np.split(text, ends[:-1])]
