"""The front end for a user's own tensors: `shardsync.all_reduce`."""
