"""The constants that decide how fast the CPU's kernels run. None changes a value in a row.

`python -m benchmarks.kernels` shows their effect. They are compiled into the kernels, and editing
this file makes the next process compile again.
"""

# Values in a tile. A few tiles of fp32 should fit in the first-level cache. It must be a multiple
# of `STRIP` and of `wire.QUANT_BLOCK`.
TILE = 1024

# Values that a sum keeps in registers while it goes down the rows. 64 take half of AVX2's sixteen
# registers. It must be a multiple of 32, which is one cache line of bf16.
STRIP = 64

# Rows that a sum adds in one pass over its tile. More rows mean fewer loads and stores of the
# tile, but more streams for the memory system to follow at once.
ROWS_PER_PASS = 4

# Whether each pass of a sum prefetches what the next pass will read.
PREFETCH_ROWS = True

# Whether `reduce` prefetches a target that it will add to, before it sums that target's tile.
PREFETCH_TARGETS = True

# How many bytes ahead of itself a sum of squares prefetches.
SQUARES_AHEAD = 2048

# Where a prefetch should put a line: 3 is the first-level cache, 2 the second and 1 the third.
PREFETCH_LOCALITY = 3

# A call that writes this many bytes stores them past the cache, since they would be evicted before
# their next use anyway.
STREAM_BYTES = 6 * 2**20

# The fewest values that are worth a thread. Waking a thread takes longer than moving fewer.
GRAIN = 256 * 1024
