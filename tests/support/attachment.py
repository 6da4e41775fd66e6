"""Models under stock and under shardsync, and telling which of the two reduces one."""

import contextlib
import logging
from logging.handlers import BufferingHandler

from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync._tools.reducers import ddp_reducers_of
from shardsync._torch.fsdp_group import groups_of

from .oracle import assert_grads, backward, shard


def stock(kind, model):
    return DDP(model) if kind == "DDP" else shard(model, fully_shard=fsdp.fully_shard)


def is_attached(model):
    # Before `explain` refuses a model, it lists every object of the process in search of a DDP.
    # That takes time and memory in proportion to the process's age, so sharded models go without.
    if (groups := groups_of(*model.modules())) and not ddp_reducers_of(model):
        return any(group.hooks for group in groups)
    try:
        shardsync.explain(model)
    except ValueError:
        return False
    return True


def algorithms(model):
    return {bucket.transfers[0].algorithm for bucket in shardsync.explain(model).buckets}


def steps(model, single, count=2, tolerance=1e-5):
    """Run `count` backward passes, and hold each one's gradients to the single process's."""
    for step in range(count):
        model.zero_grad()
        single.zero_grad()
        backward(model, single, step)
        assert_grads(model, single, tolerance)


@contextlib.contextmanager
def enabled(*policy):
    """Keep `shardsync.enable` in force. Gives the list of the records that it logs."""
    handler = BufferingHandler(99)
    logging.getLogger("shardsync").addHandler(handler)
    shardsync.enable(*policy)
    try:
        yield handler.buffer
    finally:
        shardsync.disable()
        logging.getLogger("shardsync").removeHandler(handler)
