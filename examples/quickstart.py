"""The README's script. Run: torchrun --nproc-per-node 2 examples/quickstart.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardsync

dist.init_process_group()
model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
for module in (*model, model):
    fully_shard(module)
shardsync.attach(model)  # the one line; it takes a DDP model too

batch = torch.randn(8, 1024)
result = shardsync.compare(model, lambda: model(batch).square().mean().backward())
if dist.get_rank() == 0:
    print(result)  # time, memory and distance from stock, and the policy to use
dist.destroy_process_group()
