from types import SimpleNamespace
from unittest import mock

import pytest

from shardsync_kernels.torch_ops import TorchKernels, sums
from tests.support.interpreter import quick_interpreter


@pytest.fixture(
    scope="module",
    params=[
        "torch",
        "torch-in-pieces",
        "interpreter",
        pytest.param("compiled", marks=pytest.mark.gpu),
        pytest.param("torch-on-gpu", marks=pytest.mark.gpu),
    ],
)
def path(request):
    """A set of kernels, and the device it runs on."""
    if request.param.startswith("torch"):
        piece = 64 if request.param == "torch-in-pieces" else sums.CPU_PIECE
        with mock.patch.object(sums, "CPU_PIECE", piece):
            yield SimpleNamespace(
                kernels=TorchKernels(), device="cuda" if "gpu" in request.param else "cpu"
            )
        return
    triton_ops = pytest.importorskip("shardsync_kernels.triton_ops")
    if (request.param == "interpreter") != triton_ops.INTERPRETED:
        pytest.skip("Triton is either interpreted or compiled in one process")
    with quick_interpreter():
        yield SimpleNamespace(
            kernels=triton_ops.TritonKernels(), device="cpu" if triton_ops.INTERPRETED else "cuda"
        )
