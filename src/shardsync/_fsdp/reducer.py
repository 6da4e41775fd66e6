"""How an FSDP group's gradients are accumulated and reduced. `trigger.py` decides when."""

import functools
import itertools
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._plan.marks import MarkedPlaces
from .._plan.policy import ReducePolicy
from .._reduce.bucket import Bucket
from .._reduce.clock import waiting
from .._reduce.ledger import Ledger
from .._reduce.reducer import Reducer
from .._reduce.writer import GradWriter
from .._torch.autograd import profiled
from .._torch.fsdp_group import ParamGroup, Settings
from .._torch.fsdp_param import ShardedParam
from .planner import Planner, agree_on_groups
from .root import RootState
from .schedule import Held, Schedule


class _Planned(NamedTuple):
    """What a `Schedule` was made for. It is replaced when any of this changes."""

    trainable: list[bool]
    marks: dict[int, DeviceMesh]
    policy: ReducePolicy


class FSDPReducer(Reducer):
    """Reduces one parameter group. After a change of policy, it takes over from `previous`."""

    def __init__(
        self, group: ParamGroup, policy: ReducePolicy, previous: "FSDPReducer | None"
    ) -> None:
        self.group, self.policy, self.planner = group, policy, Planner(group, policy)
        self.params = self.planner.params
        self.writer: GradWriter = previous.writer if previous else GradWriter()
        self._marks = MarkedPlaces([param.places for param in self.params])
        self._schedule: Schedule | None = None
        self._planned: _Planned | None = None
        # While gradients accumulate on this rank: which parameters have been trainable meanwhile.
        self._accumulated: list[bool] | None = previous._accumulated if previous else None
        self._ledger: Ledger | None = None  # the root's, under `watch=True` once it has run
        if previous is None and self.holds_gradients():
            self._accumulated = self.trainable()

    @functools.cached_property
    def root(self) -> RootState:
        return RootState.of(self.group)

    @property
    def sums_in_host(self) -> bool:
        """Whether a backward that does not sync reduce-scatters inside each host."""
        return self.policy.accumulate == "host" and self.planner.shares_host

    @property
    def accumulating(self) -> bool:
        """Whether a backward that did not sync has left its gradients on this rank."""
        return self._accumulated is not None

    @property
    def held(self) -> Held | None:
        """Why a partly reduced gradient is being held back, or None if there is none."""
        return None if self._schedule is None else self._schedule.held

    def start_watching(self) -> None:
        """Take up the root's ledger if the policy asks for that. The root must have run."""
        if self.policy.watch and self._ledger is None:
            root = self.root
            root.ledger = self._ledger = root.ledger or Ledger(
                self.group.device, self.policy.kernels
            )
            self.group.time_gathers(self._ledger.clock.waiting_in_step)

    @property
    def absent(self) -> set[str]:
        """The names of the parameters whose gradient this rank has lacked in some reduction."""
        return set() if self._schedule is None else self._schedule.absent

    def holds_gradients(self) -> bool:
        """Whether any unsharded parameter has a gradient."""
        return any(map(ShardedParam.holds_gradient, self.params))

    def owes_reduction(self, settings: Settings) -> bool:
        """Whether the group must be reduced although this rank's backward did not enter it."""
        held = self.held
        return (
            self._accumulated is not None
            or (held is Held.IN_HOST and settings.reduce)
            or (held is Held.FOR_REPLICAS and settings.reduce and settings.all_reduce)
            or (settings.fill_unused and self.group.was_gathered)  # as stock does
            or self.holds_gradients()
        )

    def trainable(self) -> list[bool]:
        """Which parameters to reduce. One frozen during an accumulation stays in until its end."""
        now = [param.trainable for param in self.params]
        if self._accumulated is not None:
            now = [a or b for a, b in zip(now, self._accumulated)]
        if self._planned is not None and self.held is not None:
            now = [a or b for a, b in zip(now, self._planned.trainable)]
        return now

    def accumulate(self) -> None:
        """Leave the gradients where torch would, to be added to by the next backward."""
        self._accumulated = self.trainable()
        for param in self.params:
            param.keep_gradient()
        if self.planner.pool is not None and not self.sums_in_host:
            self.planner.pool.trim()  # whole gradients now fill the memory

    def reduce(self, settings: Settings) -> None:
        """Take the group's gradients, and reduce them as far as `settings` ask for."""
        if any(trainable := self.trainable()):
            self.start_watching()
            schedule, ledger = self._schedule_for(trainable, settings), self._ledger
            self.planner.follow(settings)
            self.writer.ledger = ledger
            if ledger is not None:
                ledger.open()
            with profiled("bucket", self.group.name), self._waiting():
                watched = schedule.reduce(self._accumulated is not None, settings).watched
            if ledger is not None and watched is not None:
                parameters = [param.parameter for param in schedule.params]
                watched.enter(ledger, parameters)
                ledger.count(parameters, settings.divide_factor)
                if settings.hook is not None:  # it may bring in other ranks' gradients
                    ledger.dependent.update(map(id, parameters))
                self.root.unfinished.add(self.group.key)
        self._accumulated = None

    def resolve_unused(self) -> None:
        """Set `.grad` for the parameters that only other ranks used."""
        if self._schedule is not None:
            self._schedule.resolve_unused()

    def wait(self) -> None:
        """Make `.grad` safe to read."""
        if self._schedule is not None:
            with self._waiting():
                self._schedule.wait()
            if self._ledger is not None and self.held is None:
                self.root.finish(self.group)

    def _waiting(self) -> AbstractContextManager[None]:
        return waiting(None if self._ledger is None else self._ledger.clock)

    def reset(self) -> None:
        """Drop every gradient that is not reduced, and end the work that is in flight."""
        self._accumulated = None
        for param in self.params:
            param.drop_gradient()
        if self._schedule is not None:
            self._schedule.forget()
        if self.planner.agreed_on is not None:
            self.root.reset()
            self.wait()

    def _schedule_for(self, trainable: list[bool], settings: Settings) -> Schedule:
        """The schedule for these parameters and settings. It is made anew if they have changed."""
        planner = self.planner
        wanted = (trainable, self._marks.current(), planner.policy_for(settings))
        if self._schedule is not None and self._planned == wanted:
            return self._schedule
        if (held := self.held) is not None:
            raise RuntimeError(
                f"the trainable parameters, marks or custom collectives of {self.group.name} "
                f"changed while {held.setting} was holding gradients. Change them after a step."
            )
        self.wait()
        if planner.describe() != planner.agreed_on:
            agree_on_groups([planner])
        params = list(itertools.compress(self.params, trainable))
        bucket = planner.bucket(params, self.root)
        self._schedule = Schedule(self.group, bucket, params, self.writer, _is_accumulating)
        self._planned = _Planned(*wanted)
        return self._schedule

    # For the tools

    def parameters(self) -> list[nn.Parameter]:
        return [param.parameter for param in self.params]

    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        params = self._schedule.params if self._schedule else self.planner.trainable()
        if not params:
            return []
        bucket = self._schedule.bucket if self._schedule else self.planner.bucket(params, None)
        return [(bucket, [param.parameter for param in params])]

    @property
    def ledger(self) -> Ledger | None:
        return self._ledger


def _is_accumulating(group: ParamGroup) -> bool:
    reducer = getattr(group.hooks, "reducer", None)
    return reducer is not None and reducer.accumulating
