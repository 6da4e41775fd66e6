"""Lightning Fabric with DDP. It starts its own ranks.

Run: shardsync run examples/fabric_ddp.py
"""

import torch
from lightning import Fabric
from torch import nn


def set_up(fabric: Fabric) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16))
    return fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))


def train(fabric: Fabric, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    torch.manual_seed(1 + fabric.global_rank)
    for microbatches in torch.randn(3, 2, 4, 16, device=fabric.device):
        for index, inputs in enumerate(microbatches, start=1):
            with fabric.no_backward_sync(model, enabled=index < len(microbatches)):
                loss = nn.functional.mse_loss(model(inputs), inputs.sin())
                fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        fabric.print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    fabric = Fabric(strategy="ddp", devices=2)
    fabric.launch()
    train(fabric, *set_up(fabric))
