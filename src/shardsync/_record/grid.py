"""A table by rank and step whose size is fixed, however many of either there are."""

import numpy as np

# At these counts a cell is still about three pixels each way, so a single one can be seen.
ROWS, COLUMNS = 64, 512


class Grid:
    """Keeps the largest, or the smallest, of the values that fall into each cell.

    A cell starts as one rank at one position, which is a step's index in the record. When a value
    falls outside the table, neighbouring cells are merged in pairs until it fits.

    Args:
        keep: `np.fmax` or `np.fmin`. Both prefer any number to NaN, which marks an empty cell.
    """

    def __init__(self, keep: np.ufunc = np.fmax) -> None:
        self._keep = keep
        self._cells = np.full((ROWS, COLUMNS), np.nan)
        self._height = 1  # Ranks in a cell.
        self._width = 1  # Positions in a cell.

    def add(self, positions: np.ndarray, ranks: np.ndarray | int, values: np.ndarray) -> None:
        """Put each of `values` into the cell of its position and rank."""
        if len(values):
            self._fit(int(positions.max()) + 1, int(np.max(ranks)) + 1)
            cells = ranks // self._height * COLUMNS + positions // self._width
            self._keep.at(self._cells.reshape(-1), cells, values)

    def add_block(self, position: int, block: np.ndarray) -> None:
        """Put in `block`, which has a row of ranks for each position from `position` on.

        For a value in every cell this is several times as fast as `add`.
        """
        if not block.size:
            return
        steps, ranks = block.shape
        self._fit(position + steps, ranks)
        column, inside = divmod(position, self._width)
        merged = self._keep.reduceat(block, np.arange(-inside, steps, self._width).clip(0))
        merged = self._keep.reduceat(merged, np.arange(0, ranks, self._height), axis=1).T
        cells = self._cells[: len(merged), column : column + merged.shape[1]]
        self._keep(cells, merged, out=cells)

    def table(self, steps: int, ranks: int = 1) -> np.ndarray:
        """The cells that cover `ranks` by `steps`, each of `cell_size(steps, ranks)`."""
        self._fit(steps, ranks)
        return self._cells[: -(-ranks // self._height), : -(-steps // self._width)]

    def _fit(self, steps: int, ranks: int) -> None:
        """Merge cells until the table has room for so many steps and ranks."""
        width, height = cell_size(steps, ranks)
        while self._width < width:
            self._merge_rows(self._cells.T)
            self._width *= 2
        while self._height < height:
            self._merge_rows(self._cells)
            self._height *= 2

    def _merge_rows(self, cells: np.ndarray) -> None:
        half = len(cells) // 2
        cells[:half] = self._keep(cells[0::2], cells[1::2])
        cells[half:] = np.nan


def cell_size(steps: int, ranks: int) -> tuple[int, int]:
    """How many steps and how many ranks share a cell. Each is the least power of two that fits."""
    return 1 << ((steps - 1) // COLUMNS).bit_length(), 1 << ((ranks - 1) // ROWS).bit_length()
