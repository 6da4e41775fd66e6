"""An optimiser's step with `GradientWarning` as an error."""

import contextlib
import warnings

import pytest
import torch

from shardsync import GradientWarning


@contextlib.contextmanager
def strict():
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradientWarning)
        yield


def local_weights(model):
    return [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]


def quiet_step(model, parameters=None):
    with strict():
        torch.optim.SGD(parameters or model.parameters(), lr=0.0, foreach=False).step()


def refused_step(model, *words, parameters=None):
    """The step raises before any weight has moved, with all of `words` in its message."""
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.1, foreach=False)
    before = local_weights(model)
    with strict(), pytest.raises(GradientWarning) as raised:
        optimizer.step()
    assert all(word in str(raised.value) for word in words), raised.value
    assert all(map(torch.equal, before, local_weights(model)))
