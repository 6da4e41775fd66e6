"""Tensor-parallel peers sum each other's buckets, so they must divide the model alike."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import shardsync
from shardsync import mark_partial, replicate
from tests.support.handover import placed
from tests.support.oracle import TINY
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
SLOPES = {"a": 1, "b": 10, "c": 100}
WEIGHTS = (0.25, 0.5, 1.25, 2)  # by rank; their mean is 1


def slopes(model, names):
    """A loss whose gradient tells parameters and ranks apart. They get it in reverse order."""

    def local(parameter):
        if not isinstance(parameter, DTensor):
            return parameter
        partial = [Partial() if p.is_replicate() else p for p in parameter.placements]
        return parameter.to_local(grad_placements=partial)

    total = sum((local(model[name]) * SLOPES.get(name, 1)).sum() for name in names)
    return total * WEIGHTS[dist.get_rank()]


def found(model):
    gradients = (model[name].grad for name in SLOPES)
    return [(g.to_local() if isinstance(g, DTensor) else g).unique().item() for g in gradients]


@pytest.mark.parametrize("first", ["cba", "ab"])
@pytest.mark.parametrize("kind", ["marked", "DTensor", "two axes"])
def test_peers_whose_gradients_came_in_another_order(kind, first):
    on = mesh(dp=1, a=2, b=2) if kind == "two axes" else mesh(dp=2, tp=2)
    peers = on[on.mesh_dim_names[1:]]
    ones = [torch.ones(100) for _ in SLOPES]
    if kind == "DTensor":
        ones = [placed(tensor, peers, Replicate()) for tensor in ones]
    model = nn.ParameterDict(dict(zip(SLOPES, map(nn.Parameter, ones))))
    if kind != "DTensor":
        mark_partial(model, peers)
    replicate(model, mesh=on["dp"], bucket_mb=TINY)
    slopes(model, "abc" if any(peers.get_coordinate()) else first).backward()
    for _ in range(2):
        model.zero_grad()
        slopes(model, "abc").backward()
        assert found(model) == [slope * peers.size() for slope in SLOPES.values()]


def test_peers_whose_shards_differ_in_size():
    on = mesh(dp=2, tp=2)
    model = nn.ParameterDict()
    for name in SLOPES:
        model[name] = placed(torch.ones(10), on["tp"], Replicate())
        model[name.upper()] = placed(torch.ones(1, 20), on["tp"], Shard(0))  # 20 elements, or none
    replicate(model, mesh=on["dp"], bucket_mb=125 / 2**20)
    for _ in range(2):
        model.zero_grad()
        slopes(model, model.keys()).backward()
        assert found(model) == [2, 20, 200]


def test_a_hook_leaves_none_where_no_peer_has_a_gradient():
    on = mesh(dp=2, tp=2)
    model = nn.ParameterDict({name: torch.ones(100) for name in SLOPES})
    whole = nn.ModuleList([model, table := nn.Embedding(5, 3, sparse=True)])
    mark_partial(table, on["tp"])
    replicate(whole, mesh=on["dp"], bucket_mb=TINY)
    shardsync.register_comm_hook(whole, on.get_group("dp"), allreduce_hook)
    for names in ("abc" if on["tp"].get_local_rank() else "cba", "a"):
        whole.zero_grad()
        rows = table(torch.tensor([1])).sum() * WEIGHTS[dist.get_rank()]
        (slopes(model, names) + rows).backward()
        assert table.weight.grad.is_sparse
        assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 2, 0, 0, 0]
    assert [name for name in SLOPES if model[name].grad is not None] == ["a"]
