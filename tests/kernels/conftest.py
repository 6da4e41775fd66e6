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
        "numba",
        "numba-in-threads",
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
    if request.param.startswith("numba"):
        from shardsync_kernels import numba_ops

        threads = 3 if request.param == "numba-in-threads" else 1
        with (
            mock.patch.object(numba_ops.tuning, "GRAIN", 64),
            mock.patch("torch.get_num_threads", lambda: threads),
        ):
            yield SimpleNamespace(kernels=numba_ops.NumbaKernels(), device="cpu")
        return
    triton_ops = pytest.importorskip("shardsync_kernels.triton_ops")
    if (request.param == "interpreter") != triton_ops.INTERPRETED:
        pytest.skip("Triton is either interpreted or compiled in one process")
    with quick_interpreter(), mock.patch.object(triton_ops.launch.tuning, "peer_programs", 2):
        yield SimpleNamespace(
            kernels=triton_ops.TritonKernels(), device="cpu" if triton_ops.INTERPRETED else "cuda"
        )
