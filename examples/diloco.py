"""DiLoCo with FSDP2 islands. Run: torchrun --nproc-per-node 4 examples/diloco.py

An island is the ranks of one host. It trains its own sharded copy of the model for some steps,
without talking to the others. How far its weights have then moved is its pseudo-gradient. The
islands average these, which is all that crosses hosts, and an outer optimiser applies the mean.
On a single host, each half of the ranks plays an island.
"""

import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardsync

CONTEXT, WIDTH, BATCH = 8, 128, 32
ROUNDS, INNER_STEPS = 8, 10
INNER = {"lr": 3e-3}  # for AdamW
OUTER = {"lr": 0.7, "momentum": 0.9, "nesterov": True}  # for SGD
TEXT = torch.tensor(list("".join(topics.values()).encode()))  # Python's reference manual


def build() -> nn.Sequential:
    """A model that predicts the next byte. Every island starts from the same weights."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(256, WIDTH // CONTEXT), nn.Flatten(),
        nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 256),
    )  # fmt: skip


def loss_of(model: nn.Module, rank: int, step: int, device: str) -> torch.Tensor:
    """The loss on the batch that `rank` reads in `step`."""
    generator = torch.Generator().manual_seed(step << 16 | rank)
    windows = TEXT.unfold(0, CONTEXT + 1, 1)
    batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)].to(device)
    return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])


def train(
    mesh: DeviceMesh, wire: str = "hadamard8", rounds: int = ROUNDS
) -> tuple[nn.Module, list[float]]:
    """Train on a mesh of islands by shards. Returns the model, and this rank's loss by round."""
    device, policy = mesh.device_type, shardsync.ReducePolicy(wire=wire)
    model = build().to(device)
    for module in (model[0], model[2], model[4], model):
        fully_shard(module, mesh=mesh["shard"])
    shardsync.attach(model)  # inside an island, gradients stay exact
    weights = list(model.parameters())
    shared = [weight.detach().clone() for weight in weights]  # as all islands last agreed on them
    inner, outer = torch.optim.AdamW(weights, **INNER), torch.optim.SGD(shared, **OUTER)

    losses = []
    for number in range(rounds):
        for step in range(number * INNER_STEPS, (number + 1) * INNER_STEPS):
            loss = loss_of(model, dist.get_rank(), step, device)
            loss.backward()
            inner.step()
            inner.zero_grad()
        losses.append(loss.item())
        with torch.no_grad():
            for old, new in zip(shared, weights):
                old.grad = old - new
            # Each rank averages its own shards with the ranks that hold them on the other islands.
            moves = [old.grad for old in shared]
            shardsync.all_reduce(moves, dist.ReduceOp.AVG, mesh.get_group("island"), reduce=policy)
            outer.step()
            for agreed, weight in zip(shared, weights):
                weight.copy_(agreed)
    return model, losses


if __name__ == "__main__":
    dist.init_process_group()
    world = dist.get_world_size()
    islands = max(2, world // int(os.environ["LOCAL_WORLD_SIZE"]))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (islands, world // islands), mesh_dim_names=("island", "shard"))
    _, losses = train(mesh)
    if dist.get_rank() == 0:
        print("loss by round:", *(f"{loss:.2f}" for loss in losses))
    dist.barrier()
    dist.destroy_process_group()
