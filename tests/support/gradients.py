"""Runs the script $EXAMPLE, and saves this rank's gradients at each step in the working directory.

The example's name comes in the environment, and `sys.argv` and `__main__` stay this file's, so that
the ranks that Lightning starts come through here too.
"""

import faulthandler
import itertools
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_steps = itertools.count()
_stock_reduce = _fsdp_param_group.foreach_reduce


def stock_reduce(*args, **kwargs):
    """Leaves a trace on each rank where stock FSDP2 has reduced something."""
    Path(f"stock-fsdp-{dist.get_rank()}").touch()
    return _stock_reduce(*args, **kwargs)


def save(optimizer, args, kwargs):
    """After the step, since Lightning runs backward inside it, as the closure."""
    if isinstance(optimizer, torch.optim.SGD | torch.optim.AdamW):  # and not a wrapper of one
        grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
        local = [(g.to_local() if isinstance(g, DTensor) else g).clone() for g in grads]
        torch.save(local, f"gradients-{dist.get_rank()}-{next(_steps)}.pt")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(280, exit=True)  # no rank outlives its test
    register_optimizer_step_post_hook(save)
    _fsdp_param_group.foreach_reduce = stock_reduce
    example = Path(os.environ["EXAMPLE"])
    sys.path[0] = str(example.parent)
    runpy.run_module(example.stem, run_name="__main__")
