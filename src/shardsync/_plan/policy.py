"""The user's choices, and the kernels that follow from them."""

import functools
import logging
import sys
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Literal

import torch

from shardsync_kernels import Kernels, Slot, Wire, plan
from shardsync_kernels.torch_ops import TorchKernels
from shardsync_kernels.wire import NARROW_WIRES

logger = logging.getLogger("shardsync")

DEFAULT = sys.modules["shardsync"]  # `reduce=shardsync` means the default policy

CHOICES = {
    "algorithm": ("auto", "exchange", "native", "two_level"),
    "kernels": ("auto", "triton", "numba", "torch"),
    "wire": ("exact", *NARROW_WIRES),
    "transport": ("auto", "group", "peer"),
    "accumulate": ("local", "host"),
}


@dataclass(frozen=True)
class ReducePolicy:
    """How gradients are reduced. Every rank must use the same policy.

    Attributes:
        algorithm: `"exchange"` is an all-to-all and one fused local sum, in rank order.
            `"native"` is the backend's own reduce-scatter or all-reduce. `"two_level"` exchanges
            inside each host and then across hosts. On gloo, `"auto"` takes what sends least over
            the slowest link. On any other backend it is `native`, unless the policy asks for a
            narrow wire, for peer memory or for `accumulate="host"`.
        kernels: `"triton"`, `"numba"` or `"torch"`. `"auto"` is Triton on a GPU and Numba on the
            CPU, or torch where that is not installed.
        wire: `"exact"`, or a narrower format that is rounded at random: `"bf16"`, `"int8"`,
            `"int4"`, `"hadamard8"`, `"hadamard4"` or `"hadamard2"`. The last three rotate blocks of
            values first, which gives less error for the same bytes. If the model spans several
            hosts, only the hops between hosts are narrowed.
        seed: Makes the rounding of a narrow wire reproducible.
        watch: Measure each rank's own gradients and times, for `stats` and `find_nonfinite`.
        transport: How ranks on one host exchange gradients. `"group"` sends them through the
            process group, and `"peer"` reads them from the other ranks' memory. `"auto"` is `peer`
            on the CPU, where that is available, and otherwise `group`.
        accumulate: What a backward that does not sync does under `fully_shard`. `"local"` sends
            nothing, and holds the whole gradient. `"host"` reduce-scatters inside each host, and
            holds this rank's part; a host's ranks must then run equally many microbatches.
    """

    algorithm: Literal["auto", "exchange", "native", "two_level"] = "auto"
    kernels: Literal["auto", "triton", "numba", "torch"] = "auto"
    wire: Literal["exact", "bf16", "int8", "int4", "hadamard8", "hadamard4", "hadamard2"] = "exact"
    seed: int = 0
    watch: bool = False
    transport: Literal["auto", "group", "peer"] = "auto"
    accumulate: Literal["local", "host"] = "local"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if type(self.seed) is not int:
            raise TypeError(f"seed must be an int, not {self.seed!r}")
        if not isinstance(self.watch, bool):
            raise TypeError(f"watch must be True or False, not {self.watch!r}")
        if self.algorithm == "native" and self.wire != "exact":
            raise ValueError(
                f"algorithm='native' cannot send wire={self.wire!r}, as the backend would sum in "
                "that format. Use algorithm='auto', 'exchange' or 'two_level', or wire='exact'."
            )
        if self.algorithm == "native" and self.transport == "peer":
            raise ValueError(
                "algorithm='native' is the backend's own reduction, so it cannot use "
                "transport='peer'. Leave one of the two at 'auto'."
            )
        if self.algorithm == "native" and self.accumulate == "host":
            raise ValueError(
                "algorithm='native' cannot stop inside a host, as accumulate='host' must. "
                "Use algorithm='auto', or accumulate='local'."
            )


def narrow_wire(policy: ReducePolicy) -> Wire | None:
    """The narrow wire that `policy` asks for, or None if it asks for an exact one."""
    return NARROW_WIRES.get(policy.wire)


def allows_native(policy: ReducePolicy) -> bool:
    """Whether `policy` asks for nothing that the backend's own reduction cannot give."""
    plain = (policy.wire, policy.accumulate) == ("exact", "local") and policy.transport != "peer"
    return plain and policy.algorithm in ("auto", "native")


def as_code(policy: ReducePolicy) -> str:
    """The shortest call that makes `policy`."""
    changed = [f for f in fields(policy) if getattr(policy, f.name) != f.default]
    return f"ReducePolicy({', '.join(f'{f.name}={getattr(policy, f.name)!r}' for f in changed)})"


Reduce = ReducePolicy | ModuleType  # what `reduce=` takes: a policy, or the `shardsync` module


def as_policy(reduce: object, instead_of_none: str = "") -> ReducePolicy:
    """The policy that a `reduce=` argument stands for."""
    if isinstance(reduce, ReducePolicy):
        return reduce
    if reduce is DEFAULT:
        return ReducePolicy()
    hint = f" {instead_of_none}" if reduce is None else ""
    raise TypeError(
        f"reduce={reduce!r} is not valid. Pass the shardsync module (reduce=shardsync) or a "
        f"policy (reduce=shardsync.ReducePolicy(...)).{hint}"
    )


def require_local_accumulation(policy: ReducePolicy, caller: str) -> None:
    if policy.accumulate != "local":
        raise ValueError(
            f"accumulate={policy.accumulate!r} is for fully_shard. Under {caller} every rank keeps "
            "the whole gradient anyway, so it would save nothing. Use accumulate='local'."
        )


@functools.cache
def select_kernels(choice: str, device_type: str) -> Kernels:
    """The kernels that `ReducePolicy.kernels` stands for on this kind of device."""
    if choice == "numba" or (choice == "auto" and device_type == "cpu"):
        return _numba_kernels(choice, device_type)
    if choice == "triton" or (choice == "auto" and device_type == "cuda"):
        return _triton_kernels(choice, device_type)
    return TorchKernels()


def _numba_kernels(choice: str, device_type: str) -> Kernels:
    if device_type != "cpu":
        raise RuntimeError(
            f"kernels='numba' runs on the CPU, and the model is on {device_type}. "
            "Use kernels='auto'."
        )
    try:
        from shardsync_kernels import numba_ops
    except (ImportError, OSError, RuntimeError) as error:
        if choice == "numba":
            raise RuntimeError(
                f"kernels='numba' needs Numba ({error}). Install shardsync's cpu extra, or use "
                "kernels='torch'."
            ) from error
        if getattr(error, "name", None) != "numba":
            logger.warning("Numba failed (%s); gradients are packed with torch operations", error)
        return TorchKernels()
    return numba_ops.NumbaKernels()


def _triton_kernels(choice: str, device_type: str) -> Kernels:
    try:
        from shardsync_kernels import triton_ops
    except ImportError as error:
        if choice == "triton":
            raise RuntimeError(
                f"kernels='triton' needs Triton ({error}). Install triton, or use kernels='torch'."
            ) from error
        logger.warning("Triton is missing (%s); gradients are packed with torch operations", error)
        return TorchKernels()
    if device_type == "cpu" and not triton_ops.INTERPRETED:
        raise RuntimeError(
            "kernels='triton' on the CPU needs Triton's interpreter. Set TRITON_INTERPRET=1 before "
            "Triton is imported, or use kernels='auto'."
        )
    if device_type != "cpu" and triton_ops.INTERPRETED:
        raise RuntimeError(
            "TRITON_INTERPRET=1 is set, and the interpreter cannot follow addresses on a GPU. "
            "Unset it, or use kernels='torch'."
        )
    kernels = triton_ops.TritonKernels()
    try:
        if not triton_ops.INTERPRETED:
            _launch_once(kernels, torch.device(device_type))
    except Exception as error:  # Triton reports a missing compiler or header in many ways
        if choice == "triton":
            raise RuntimeError(
                f"kernels='triton' cannot launch a kernel here ({error}). Triton needs a C "
                "compiler and Python's headers. Install those, or use kernels='torch'."
            ) from error
        logger.warning("Triton cannot run (%s); gradients are packed with torch operations", error)
        return TorchKernels()
    return kernels


def _launch_once(kernels: Kernels, device: torch.device) -> None:
    """Triton builds its launcher with a C compiler at first use. That must not fail in backward."""
    wire, tensor = Wire(torch.float32), torch.zeros(8, dtype=torch.float32, device=device)
    kernels.pack(plan([Slot((8,))], 1, wire), [tensor], torch.empty_like(tensor)[None], wire)
