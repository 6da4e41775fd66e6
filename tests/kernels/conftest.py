from types import SimpleNamespace
from unittest import mock

import pytest

from shardsync_kernels import twin
from tests.support.interpreter import quick_interpreter


@pytest.fixture(
    scope="module",
    params=[
        "twin",
        "twin-in-pieces",
        "interpreter",
        pytest.param("compiled", marks=pytest.mark.gpu),
        pytest.param("twin-on-gpu", marks=pytest.mark.gpu),
    ],
)
def path(request):
    """A set of kernels, and the device it runs on."""
    if request.param.startswith("twin"):
        piece = 64 if request.param == "twin-in-pieces" else twin._CPU_PIECE
        with mock.patch.object(twin, "_CPU_PIECE", piece):
            yield SimpleNamespace(kernels=twin, device="cuda" if "gpu" in request.param else "cpu")
        return
    fused = pytest.importorskip("shardsync_kernels.fused")
    if (request.param == "interpreter") != fused.INTERPRETED:
        pytest.skip("Triton is either interpreted or compiled in one process")
    with quick_interpreter():
        yield SimpleNamespace(kernels=fused, device="cpu" if fused.INTERPRETED else "cuda")
