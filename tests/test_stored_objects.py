"""Files that `torch.save` wrote with earlier releases of shardsync, from `data/`."""

import io
import pickle
from pathlib import Path

import pytest
import torch

import shardsync
from shardsync import ReducePolicy
from tests.support.oracle import assert_near, data

DATA = Path(__file__).parent / "data"
POLICY = ReducePolicy("two_level", wire="int8", seed=5)


@pytest.mark.ranks
def test_a_replicated_model_a_policy_a_hook_and_a_plan():
    stored = torch.load(DATA / "objects-0.1.0.pt", weights_only=False)
    assert stored["policy"] == stored["hook"][0].policy == POLICY
    assert stored["hook"][1] is shardsync.ddp_hook
    assert [p.name for p in stored["plan"].buckets[0].parameters] == ["bias", "weight"]
    assert "1 bucket of 2 parameters" in str(stored["plan"])
    model = stored["model"]
    with pytest.warns(UserWarning, match="copy of a replicated model"):
        assert model(torch.ones(2)) == 6
    shardsync.replicate(model)(data(shape=(2,))).backward()
    assert_near(model.weight.grad[0], sum(data(rank, shape=(2,)) for rank in range(4)) / 4)


def test_a_policy_as_a_safe_global():
    torch.save({"policy": POLICY}, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([ReducePolicy]):
        for source in (DATA / "policy-0.1.0.pt", file):
            assert torch.load(source, weights_only=True) == {"policy": POLICY}
    assert pickle.loads(pickle.dumps(POLICY)) == POLICY
