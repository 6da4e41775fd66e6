"""The DiLoCo example, against one process that plays every island."""

import warnings

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import shardsync
from examples import diloco
from tests.support.launch import python
from tests.support.oracle import assert_equal_everywhere, assert_near, hosts, whole
from tests.support.pool import mesh

pytestmark = pytest.mark.slow
ROUNDS = 2


def one_process():
    """The weights after `ROUNDS`, in fp64. Island `i` reads the batches of ranks 2i and 2i + 1."""
    shared, islands = diloco.build().double(), [diloco.build().double() for _ in range(2)]
    outer = torch.optim.SGD(shared.parameters(), **diloco.OUTER)
    inners = [torch.optim.AdamW(island.parameters(), **diloco.INNER) for island in islands]
    for step in range(ROUNDS * diloco.INNER_STEPS):
        for island, inner, ranks in zip(islands, inners, [(0, 1), (2, 3)]):
            inner.zero_grad()
            (sum(diloco.loss_of(island, rank, step, "cpu") for rank in ranks) / 2).backward()
            inner.step()
        if (step + 1) % diloco.INNER_STEPS == 0:
            for old, a, b in zip(*(model.parameters() for model in (shared, *islands))):
                old.grad = (old - (a + b) / 2).detach()
            outer.step()
            for island in islands:
                island.load_state_dict(shared.state_dict())
    return parameters_to_vector(shared.parameters())


@pytest.mark.ranks
@pytest.mark.parametrize(("wire", "least", "most"), [("exact", 0, 1e-4), ("int8", 1e-3, 5e-2)])
def test_it_trains_as_one_process_does(wire, least, most):
    with hosts(*"aabb"), warnings.catch_warnings():
        warnings.simplefilter("error", shardsync.GradientWarning)
        model, _ = diloco.train(mesh(island=2, shard=2), wire, ROUNDS)
    start = parameters_to_vector(diloco.build().parameters())
    moved = torch.cat([whole(weight).flatten() for weight in model.parameters()]) - start
    want = one_process() - start
    assert_near(moved, want, most)
    assert (moved - want).norm() >= least * want.norm()
    assert_equal_everywhere([moved])


def test_the_script():
    done = python("examples/diloco.py", ranks=2, CUDA_VISIBLE_DEVICES="")
    first, *_, last = map(float, done.stdout.partition("loss by round:")[2].split())
    assert last < first and "GradientWarning" not in done.stderr
