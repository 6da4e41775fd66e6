"""A training script for `shardsync run`. `{first}` stands for its first statement."""

RUN = ["-m", "shardsync", "run"]
TRAIN = """
import os, sys, time
{first}
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

def train(rank=None, store=None):
    dist.init_process_group("gloo", **({{}} if store is None else
        {{"init_method": "file://" + store, "rank": rank, "world_size": 2}}))
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    for model in (fully_shard(torch.nn.Linear(3, 3), mesh=mesh), ddp):
        model(torch.ones(3)).sum().backward()
        import shardsync
        print("wire", shardsync.explain(model).buckets[0].transfers[0].wire + ".", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.25)

if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    else:
        torch.multiprocessing.spawn(train, (os.path.abspath("store"),), 2)
"""
