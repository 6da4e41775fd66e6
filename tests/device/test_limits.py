"""Limits that only a GPU's software has, put in its place on the CPU."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from shardsync import ReducePolicy
from shardsync._plan import policy
from shardsync._torch import capture
from tests.support.oracle import BF16, Net, assert_grads, backward, shard, twins


@pytest.mark.ranks
@pytest.mark.parametrize("name", ["x" * 300, "é" * 150], ids=["long", "wide"])
def test_an_assertions_message_fits_cudas_255_bytes(name):
    model, single = twins(nn.Sequential())
    for each in (model, single):
        each.add_module(name, Net())
    single.double()
    shard(model, reduce=ReducePolicy(accumulate="host"), mp_policy=BF16)
    with mock.patch.object(torch, "_assert_async", wraps=torch._assert_async) as check:
        backward(model, single)
    assert_grads(model, single, 3e-2)
    (message,) = {call.args[1] for call in check.call_args_list}
    assert len(message.encode()) < 255 and "accumulate='local'" in message and name[:9] in message


def test_triton_without_a_c_compiler(caplog):
    triton_ops = pytest.importorskip("shardsync_kernels.triton_ops")
    select, zeros = policy.select_kernels.__wrapped__, torch.zeros
    with (
        mock.patch.object(triton_ops, "INTERPRETED", False),
        mock.patch.object(torch, "zeros", lambda size, dtype, device: zeros(size, dtype=dtype)),
        mock.patch.object(triton_ops.launch, "start") as start,
        caplog.at_level(logging.WARNING, "shardsync"),
    ):
        assert select("auto", "cuda").name == "triton" and start.call_count == 1
        start.side_effect = RuntimeError("Failed to find C compiler")
        assert select("auto", "cuda").name == "torch"
        with pytest.raises(RuntimeError, match=r"needs a C compiler.*kernels='torch'"):
            select("triton", "cuda")
    assert ["Failed to find C compiler" in record.getMessage() for record in caplog.records] == [
        True
    ]


def test_a_capture_on_another_accelerator_is_noticed():
    xpu = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    with (
        mock.patch.object(torch.accelerator, "current_accelerator", lambda: torch.device("xpu")),
        mock.patch.object(torch, "get_device_module", lambda device: xpu),
        mock.patch.object(capture, "_accelerator", capture._accelerator.__wrapped__),
    ):
        assert capture.capturing()
