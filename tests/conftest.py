import inspect
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.pool import Pool

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

if sys.platform == "linux":
    # The tests run more ranks than a small machine has cores. A gloo thread that wakes up then
    # preempts the thread whose lock it needs, and spins. Under the batch policy, which every
    # process that we start inherits, it waits for its turn, and a collective takes half the time.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


_pool = Pool()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a test marked `ranks` on every rank of the pool, instead of in this process."""
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    _pool.run(pyfuncitem.obj, arguments, *marker.args, **marker.kwargs)
    return True


def pytest_sessionfinish():
    _pool.close()
