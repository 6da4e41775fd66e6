"""What the front ends share: a bucket's `Reduction`, the `Reducer`, and the writer of `.grad`."""
