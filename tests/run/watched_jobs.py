"""Stock training scripts with faults in them. The arguments name a folder, and the jobs to run.

Each job has a process group of its own, and so is a run of its own in the record.
"""

import math
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def hsdp():
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("copy", "shard"))
    model = net()
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def backward(model, step, factor=1.0):
    torch.manual_seed(100 * step + dist.get_rank())
    loss = (model(torch.randn(32, 8)) - 1).square().mean()
    (loss * factor).backward()
    return loss


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


def faults(model):
    """A spike in one microbatch of step 3, a NaN in step 5, and an update that one rank skips."""
    optimizer, rank = sgd(model.parameters()), dist.get_rank()
    for step in range(1, 10):
        for microbatch in range(2):
            factors = {(3, 0, 1): 1e6, (5, 1, 2): math.nan}
            backward(model, step, factors.get((step, microbatch, rank), 1.0))
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if step != 5 and (step, rank) != (7, 1):
            optimizer.step()
        optimizer.zero_grad()


def ddp_faults():
    faults(DDP(net()))


def hsdp_faults():
    faults(hsdp())


def closure():
    model = DDP(net())
    optimizer = sgd(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        optimizer.step(lambda step=step: backward(model, step))


def two_optimisers():
    model = hsdp()
    optimizers = [sgd(model[0].parameters()), sgd(model[2].parameters())]
    for step in range(4):
        backward(model, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def uneven_inputs():
    """In the first epoch, rank 1 runs out of data two steps early."""
    model = DDP(net())
    optimizer = sgd(model.parameters())
    for steps in (2 if dist.get_rank() == 1 else 4, 4):
        with model.join():
            for step in range(steps):
                optimizer.zero_grad()
                backward(model, step)
                optimizer.step()


def in_backward():
    import shardsync

    model = shardsync.attach(hsdp())
    shardsync.step_in_backward(model, torch.optim.SGD, lr=0.01)
    for step in range(4):
        backward(model, step)


def own_policy():
    import shardsync

    policy = shardsync.ReducePolicy(wire="int8")
    for model in (
        shardsync.attach(DDP(net()), reduce=policy),
        shardsync.replicate(net(), reduce=policy),
    ):
        backward(model, 0)
        sgd(model.parameters()).step()
        assert shardsync.explain(model).buckets[0].transfers[0].wire == "int8"


def one_rank_has_no_model():
    group = dist.new_group([0])
    if dist.get_rank() == 0:
        model = DDP(net(), process_group=group)
        optimizer = sgd(model.parameters())
        for step in range(300):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()


def crash():
    """The script ends itself over a NaN, before any optimiser has seen it."""
    model = DDP(net())
    backward(model, 0, math.nan if dist.get_rank() == 0 else 1.0)
    dist.barrier()
    sys.exit()


if __name__ == "__main__":
    for number, job in enumerate(sys.argv[2:]):
        store = f"file://{sys.argv[1]}/store{number}"
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        os.environ["SHARDSYNC_HOST"] = f"node{place['rank']}"
        dist.init_process_group("gloo", init_method=store, **place)
        globals()[job]()
        dist.barrier()
        dist.destroy_process_group()
    print("trained")
