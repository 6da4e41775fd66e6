"""Keeping a forked child, such as a data loader's worker, away from its parent's ranks."""

import os


def refuse_in_child(owner: int) -> None:
    """Raise unless this is the process with the id `owner`.

    A child inherits its parent's shared memory and sockets, but none of its threads. Anything that
    it sent would be taken for the parent's gradient.
    """
    if os.getpid() != owner:
        raise RuntimeError(
            "shardsync: this process was forked from the rank that owns the model, and cannot "
            "reduce its gradients. Run backward in the rank itself, or here on a copy.deepcopy of "
            "the bare module."
        )
