"""`compare`: the user's own step, under stock and under each policy."""

import collections
import contextlib
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._plan.agreement import host_name
from .._plan.policy import Reduce, ReducePolicy, as_policy
from .._plan.topology import Hosts
from .._reduce import guard
from .._reduce.causes import Cause
from .._reduce.warning import warn
from .._torch import capture
from .._torch.tensors import local_of
from .._torch.version import check_version
from . import measuring, switch
from .comparison import Comparison, Trial, label
from .console import say
from .diagnosis import from_everyone
from .ownership import Ownership
from .snapshot import Snapshot
from .trials import Trials, exact_policies, parts_of

_CHANGED = (
    "step changes the weights{}, so its runs could not be compared. "
    "Let it run only forward and backward, without optimizer.step()."
)
# The causes that certainly leave a gradient unreduced, for which a step is refused.
_UNREDUCED = {
    Cause.DDP_NOT_SYNCED, Cause.DDP_LATE_PARAMETER, Cause.NOT_SYNCED, Cause.FSDP_LATE_PARAMETER,
}  # fmt: skip


@dataclass
class _Record:
    """What this rank has measured under one policy."""

    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    # For each parameter, two squared norms: of its gradient minus stock's, and of stock's.
    squares: dict[str, tuple[float, float]] = field(default_factory=dict)


def compare(
    model: nn.Module | Sequence[nn.Module],
    step: Callable[[], object],
    *,
    policies: Sequence[Reduce] | None = None,
    repeats: int = 5,
) -> Comparison:
    """Run `step` under stock and under each policy, and say which to use. Print the result.

    Every rank of the job must call it, between two steps of training. Each run starts from the same
    buffers and random state, and from no gradients. Parameters, buffers, gradients, the global
    generators and the attachment are left as they were, also if `step` raises. Rank 0 prints its
    progress to stderr.

    Args:
        model: An FSDP2, DDP or replicated model, attached or not, or a list of pipeline stages.
        step: Runs forward and backward, each time on the same batch.
        policies: What to try. By default, those that make sense for these hosts and devices.
        repeats: The timed steps under each, taken in turns. One or two untimed steps precede each.

    Returns:
        A `Comparison`, which is the same on every rank and prints as a table with advice.

    Raises:
        TypeError, ValueError: If an argument is not as above, or stock could not reduce `model`.
        RuntimeError: If `step` changes the weights, gives no gradient or leaves one unreduced, or
            if `model` is in the middle of an accumulation.
    """
    models = list(model) if isinstance(model, list | tuple) and model else [model]
    if not callable(step):
        raise TypeError(f"step must be a function with no arguments, not {type(step).__name__}")
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    if policies is not None and not isinstance(policies, list | tuple):
        raise TypeError(f"policies must be a list of ReducePolicy, not {policies!r}")
    check_version()
    capture.refuse("compare", "Call it with a step that runs eagerly.")
    race = _Race(models, step)  # type: ignore[arg-type]
    hint = "Stock is always the first row, so leave None out of policies."
    chosen = race.suitable() if policies is None else [as_policy(each, hint) for each in policies]
    race.trials.check(chosen)
    contenders = [None, *dict.fromkeys(chosen)]
    everyone = from_everyone(race.run(contenders, repeats))
    by_policy = list(zip(*everyone))
    return Comparison(tuple(_trial(*pair, by_policy[0]) for pair in zip(contenders, by_policy)))


class _Race:
    """Runs the user's step under stock and under each policy, and measures it on this rank."""

    def __init__(self, models: Sequence[nn.Module], step: Callable[[], object]) -> None:
        self.trials, self._step = Trials(parts_of(models)), step
        self._warned = False  # of a sharded weight that the step uses directly
        groups, wrappers, replicated = self.trials.parts
        owners = [*groups, *wrappers, *(reducer.axis for reducer in replicated)]
        if not owners:
            raise ValueError("model has no parameters for FSDP2 to reduce")
        self._device: torch.device = owners[0].device  # type: ignore[attr-defined]
        self._models, self._parameters = models, dict[str, nn.Parameter]()
        for holding in Ownership(models, None).holdings:
            name = holding.name  # stages may each have one of this name
            while name in self._parameters:
                name += "'"
            self._parameters[name] = holding.parameter

    def suitable(self) -> list[ReducePolicy]:
        """The policies to try by default, for these hosts and devices. Collective."""
        hosts = Hosts(from_everyone(host_name()))
        found = exact_policies(hosts, on_cpu=self._device.type == "cpu")
        real = all(from_everyone(not any(p.is_complex() for p in self._parameters.values())))
        if len(hosts.rows) > 1 and real:
            found += [ReducePolicy(wire=w) for w in ("hadamard8", "hadamard4", "hadamard2")]
        return [*found, *self.trials.policies_in_use()[:1]]

    def run(self, contenders: Sequence[ReducePolicy | None], repeats: int) -> list[_Record]:
        """Measure each contender `repeats` times, and restore the model. None stands for stock."""
        records, turns = [_Record() for _ in contenders], repeats * len(contenders)
        say(f"shardsync.compare: warming up for {turns} turns")
        self._snapshot = Snapshot(self._models, self._parameters, self._device)
        with contextlib.ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.callback(register_optimizer_step_pre_hook(self._refuse_stepping).remove)
            self._snapshot.rewind()
            stack.enter_context(switch.paused())
            stack.enter_context(self.trials.set_aside())
            self.trials.find_unused(self._time)
            with self.trials.under(None):
                reference = self._reference()
            for turn in range(repeats):
                # In rotating order, so that drift and what ran before affect all alike.
                for at in range(len(records)):
                    index = (turn + at) % len(records)
                    with self.trials.under(contenders[index]):
                        self._measure(records[index], None if turn else reference)
                    say(
                        f"shardsync.compare: turn {turn * len(records) + at + 1} of {turns}, "
                        f"{1e3 * records[index].seconds[-1]:,.1f} ms a step under "
                        f"{label(contenders[index])}"
                    )
                self._check_weights()
        return records

    def _reference(self) -> dict[str, torch.Tensor]:
        """Stock's gradients by parameter name, copied to the CPU."""
        self._time()
        self._check_weights()
        for _ in range(self.trials.warm_up):
            self._time()
        found = {
            name: local_of(parameter.grad).detach().to("cpu", copy=True)
            for name, parameter in self._parameters.items()
            if parameter.grad is not None
        }
        if not any(from_everyone(bool(found))):
            raise RuntimeError("step gave model no gradient. End it with a backward that syncs.")
        return found

    def _measure(self, record: _Record, reference: Mapping[str, torch.Tensor] | None) -> None:
        """Add one timing to `record`. With a `reference`, also measure memory and the error."""
        for _ in range(self.trials.warm_up):
            self._time()
        record.seconds.append(self._time())
        if reference is None:
            return
        self._snapshot.rewind()
        measuring.reset_peak(self._device)
        self._step()
        record.peak_bytes = measuring.peak_bytes(self._device)
        self._check_reduced()
        for name, parameter in self._parameters.items():
            got, want = _wide(parameter.grad), _wide(reference.get(name))
            record.squares[name] = float((got - want).norm()) ** 2, float(want.norm()) ** 2

    def _time(self) -> float:
        """The seconds of one step, which all ranks start together and from the saved state."""
        self._snapshot.rewind()
        module = torch.get_device_module(self._device)
        dist.all_reduce(torch.zeros(1, device=self._device))
        module.synchronize()
        start = time.perf_counter()
        self._step()
        module.synchronize()
        return time.perf_counter() - start

    def _check_reduced(self) -> None:
        """Raise if the step went around the reduction, which would make all policies look alike."""
        if fault := self._fault(_UNREDUCED):
            raise RuntimeError(
                "step leaves gradients that nothing has reduced, so there is nothing to compare. "
                f"An optimiser's step would give this warning: {fault}"
            )
        # Only a warning, because a penalty on the weights alone looks the same and is right.
        if not self._warned and (fault := self._fault({Cause.FSDP_DIRECT_USE})):
            self._warned = True
            warn(fault)

    def _fault(self, causes: Collection[Cause]) -> str | None:
        """The message of the first rank whose gradients have one of `causes`. Collective."""
        faults = from_everyone(guard.first_fault([*self._parameters.values()], causes))
        return next(filter(None, faults), None)

    def _check_weights(self) -> None:
        if changed := next(filter(None, from_everyone(self._snapshot.changed_weights()[:1])), None):
            raise RuntimeError(_CHANGED.format(f", such as {changed[0]}"))

    def _refuse_stepping(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Raise before an optimiser steps this model, because its state could not be put back."""
        own = {id(parameter) for parameter in self._parameters.values()}
        if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
            raise RuntimeError(_CHANGED.format(""))


def _wide(gradient: torch.Tensor | None) -> torch.Tensor:
    if gradient is None:
        return torch.zeros(())
    dense = local_of(gradient).detach().cpu().to_dense()
    return dense.to(torch.promote_types(dense.dtype, torch.float64))


def _trial(
    policy: ReducePolicy | None, ranks: Sequence[_Record], stock: Sequence[_Record]
) -> Trial:
    """Combine all ranks' records for `policy` into one row of the result."""
    own, theirs = ([*map(max, zip(*(r.seconds for r in each)))] for each in (ranks, stock))
    speed, low, high = measuring.speed(own, theirs)
    squares = collections.defaultdict(list)
    for record in ranks:
        for name, pair in record.squares.items():
            squares[name].append(pair)
    totals = [map(sum, zip(*pairs)) for pairs in squares.values()]
    errors = [math.sqrt(off / whole) if whole else off and math.inf for off, whole in totals]
    error = math.nan if any(map(math.isnan, errors)) else max(errors, default=0.0)
    peak = max((r.peak_bytes for r in ranks if r.peak_bytes is not None), default=None)
    return Trial(policy, statistics.median(own), speed, (low, high), peak, error)
