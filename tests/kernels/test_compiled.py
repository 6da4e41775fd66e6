"""What the kernels compile to, for four GPUs, through the real launch code."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]
BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "stochastic": 16, "int8": 8, "int4": 4}
BITS |= {"hadamard8": 8, "hadamard4": 4, "hadamard2": 2}
KERNELS = ["pack", "pack+watch", "pack+add", "reduce", "scattered", "unpack", "unpack parts"]
KERNELS += ["relay", "relay scattered"]
# A rotation takes long to compile, so each rotated wire is checked in two kernels, which between
# them store a row and load one. Together they cover every kernel function.
ROTATED_KERNELS = {
    "hadamard8": ["relay", "unpack parts"],
    "hadamard4": ["pack+watch", "scattered"],
    "hadamard2": ["pack", "reduce"],
}
SOURCES = 4
TENSOR_BITS = 32 + 16 + 16  # every kernel has a branch for each of fp32, bf16 and fp16


def compile_for(**arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compiler", json.dumps(arguments)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def reports():
    each = {"wires": list(BITS), "names": ROTATED_KERNELS}
    jobs = {target: {"target": target, **each} for target in TARGETS}
    many = {"wires": ["bf16"], "names": {"bf16": ["pack", "reduce"]}}
    jobs["many on sm_90"] = {"target": "sm_90", "tensors": 700, **many}
    jobs["many on gfx942"] = {"target": "gfx942", "tensors": 448, **many}
    wide = {
        "wires": ["bf16", "int4"],
        "names": {"bf16": ["reduce"], "int4": ["reduce"]},
        "world": 512,
    }
    jobs["512 ranks"] = {"target": "sm_90", **wide}
    peers = {"wires": ["hadamard8"], "names": {"hadamard8": ["relay scattered"]}, "world": 8}
    jobs["8 peers"] = {"target": "sm_90", **peers}
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(jobs, pool.map(lambda job: compile_for(**job), jobs.values())))


def wide_accesses(kernel, wire):
    """The 128-bit loads and stores in each thread, if the whole aligned path has them."""
    per_thread = 32 if wire == "int4" else 16
    row, tensor = per_thread * BITS[wire] // 128, per_thread * TENSOR_BITS // 128
    # The loop over the later rows is not unrolled on a rotated wire.
    sources = 2 if wire in ROTATED_KERNELS else SOURCES
    if kernel.startswith("pack"):
        return 2 * tensor, row  # contiguous and strided shards
    if kernel.startswith("relay"):
        return sources * row, row
    return (1 if kernel.startswith("unpack") else sources) * row + tensor, tensor


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("wire", BITS)
def test_machine_code(reports, target, wire):
    for kernel in ROTATED_KERNELS.get(wire, KERNELS):
        found = reports[target][f"{kernel}/{wire}"]
        loads, stores = wide_accesses(kernel, wire)
        assert found["wide_loads"] >= loads and found["wide_stores"] >= stores, kernel
        assert found["spilled"] == 0, kernel
        assert (found["launches"], found["variants"]) == (1, 1), kernel
        # An unaligned tensor must not take wide accesses, which would fault.
        assert kernel.startswith("relay") or found["short_accesses"] >= 8, kernel
        if target != "gfx942":
            assert found["inexact"] == 0, kernel
            assert found["native_bf16"] or wire != "bf16", kernel


@pytest.mark.parametrize("job", ["many on sm_90", "many on gfx942", "512 ranks", "8 peers"])
def test_hundreds_of_tensors_or_ranks_take_one_launch_of_one_variant(reports, job):
    for found in reports[job].values():
        assert (found["launches"], found["variants"], found["spilled"]) == (1, 1, 0)


@pytest.mark.parametrize("job", [*TARGETS, "many on sm_90", "512 ranks"])
def test_the_shortcut_makes_the_launches_that_tritons_dispatch_would(reports, job):
    for name, found in reports[job].items():
        assert found["same_by_shortcut"], name
        assert found["dispatched"] == 3 if job == "gfx942" else found["dispatched"] <= 1, name
