"""`shardsync run --compare`: stock and the exact policies take turns on the job's own steps.

Each rank times its steps by itself. When a turn is over the ranks meet, as [Note: meetings]
describes, and only a meeting of all of them changes the reduction. If one fails, training goes on
as it was, which is always right.
"""

import collections
import contextlib
import dataclasses
import gc
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .._plan.agreement import host_name
from .._plan.policy import CHOICES, ReducePolicy, as_code
from .._plan.topology import Hosts
from .._tools import measuring, switch
from .._tools.comparison import label
from .._tools.console import rank, say
from .._tools.trials import exact_policies
from .._torch import autograd, capture
from .explaining import name_of
from .meetings import Meetings
from .models import Digests, Models, policy_of
from .optimizer_steps import OptimizerSteps, StepCounter
from .turns import MOST_STEPS, ROUNDS, Turns, argument_for, command_for

# A job that uses CUDA graphs captures them after a few steps, which under DDP are at least 11. It
# must do so under the policy that it has warmed up, so on a GPU the turns begin only after these.
GPU_OPENING_STEPS = 12
# A rank waits this many seconds for the others, and one step on top, since a pipeline's stages end
# theirs at different times.
PATIENCE = 10.0
MOST_MISSES = 5  # failed meetings in a row, after which the ranks give up

_GRAPH = "the job captures a CUDA graph, whose replays keep the reduction that was captured"


class _Note(NamedTuple):
    """What one rank brings to a meeting."""

    rank: int
    host: str
    on_cpu: bool
    warm_up: int
    steps: int  # how many the job has run
    objection: str  # why there can be no further turn, or an empty string
    objection_to_stock: str  # why stock may take none, or an empty string
    home: str  # the policy that its models return to, as code
    refused: list[str]  # the policies that its models cannot take, as code
    names: Digests  # from `Models.names`, at the first meeting
    absent: Digests  # from `Models.absent`
    seconds: float | None  # its median step, if it has run the whole turn
    peak_bytes: int | None


class _Outcome(NamedTuple):
    """What all ranks take from a meeting."""

    speaker: int  # the lowest rank that takes part, which prints
    steps: int
    warm_up: int
    objection: str
    objection_to_stock: str
    can_return: bool  # whether the models can go back to the policy that they began under
    policies: list[dict[str, Any]]  # the fields of those that are to take turns
    seconds: float | None
    peak_bytes: int | None


class Compare:
    """A `Follower` that runs the comparison, and then leaves the models as it found them.

    `policy` is that of the flags. The models that have it take turns. If there are none, those to
    which the script has given a policy do.
    """

    def __init__(self, policy: ReducePolicy) -> None:
        self._policy, self._models, self._counter = policy, Models(policy, False), StepCounter()
        self._meetings: Meetings | None = None  # from the first model until the end
        self._turns: Turns | None = None  # from the first meeting
        self._hooks = contextlib.ExitStack()  # closing it ends every call from the job
        self._seconds: list[float] = []  # of each step of the present turn, on this rank
        self._start = 0.0  # when the running step began
        self._peak_bytes: int | None = None  # of the present turn
        self._misses, self._speaker, self._ended = 0, 0, False

    def __call__(self, model: nn.Module) -> None:
        if self._ended or not any(parameter.requires_grad for parameter in model.parameters()):
            return
        if self._turns is not None:
            self._say(f"leaves out {name_of(model)}, which first ran after the turns had begun.")
        elif not self._admit(model):
            self._leave_out(model)
        elif self._meetings is None:
            self._meetings, self._start = Meetings("compare"), time.perf_counter()
            self._hooks.callback(OptimizerSteps(self._after_step, self._at_exit).close)
            self._hooks.callback(switch.before_each_forward(self._notice_capture))

    def _admit(self, model: nn.Module) -> bool:
        """Add `model` if it can take turns with the others, or in place of the script's models."""
        if (policy := policy_of(model)) is None:
            return False
        scripted = not switch.has_taken(model) or policy != self._policy
        if not self._models or (self._models.scripted and not scripted):
            for each in self._models:
                self._leave_out(each)
            self._models, self._counter = Models(policy, scripted), StepCounter()
        return scripted == self._models.scripted and self._models.add(model)

    def _leave_out(self, model: nn.Module) -> None:
        self._say(
            f"leaves out {name_of(model)}, because the script gives it a reduction of its own. "
            "Call shardsync.compare(model, step) for it."
        )

    def _notice_capture(self) -> None:
        if capture.capturing():
            self._give_up(_GRAPH)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._notice_capture()
        if self._ended or autograd.in_backward():
            return
        if not self._models:
            self._give_up("the models that it compared are gone")
        elif (key := self._models.first_stepped_by(optimizer)) is not None:
            whole, last = self._counter.note(key), self._counter.most >= MOST_STEPS
            if (whole or last) and self._models.settled():
                self._end_step(whole, last)
            elif last:
                self._miss("a model is in the middle of an accumulation at every step")

    def _end_step(self, whole: bool, last: bool) -> None:
        """Time the step if it is a `whole` one, and meet the other ranks if that is due."""
        device, turns = self._models.device, self._turns
        torch.get_device_module(device).synchronize(device)
        if whole:
            self._seconds.append(time.perf_counter() - self._start)
        if turns is None:
            over = device.type == "cpu" or self._counter.most >= GPU_OPENING_STEPS
        else:
            over = len(self._seconds) >= turns.length
            if turns.rounds == 0 and len(self._seconds) == turns.length - 1:
                gc.collect()  # the last turn's buffers
                measuring.reset_peak(device)
            elif turns.rounds == 0 and len(self._seconds) == turns.length:
                self._peak_bytes = measuring.peak_bytes(device)
        self._meet(due=over or last)
        self._counter.begin_step()
        self._start = time.perf_counter()

    def _meet(self, due: bool) -> None:
        """Go to a meeting if one is `due`, or if the other ranks have waited for one in vain."""
        assert self._meetings is not None
        try:
            if not (due or self._meetings.missed()):
                return
            patience = PATIENCE + min([*self._seconds, 60.0])
            found = self._meetings.attend(self._note(), self._conclude, patience)
        except RuntimeError as error:  # another rank has given up, or the store has gone
            self._give_up(str(error).partition("\n")[0])
            return
        if found is None:
            self._miss("the ranks do not end their optimisers' steps together")
        else:
            self._follow(_Outcome(*found))

    def _note(self) -> _Note:
        models, turns, seconds = self._models, self._turns, None
        if turns is not None and len(self._seconds) >= turns.length:
            seconds = statistics.median(self._seconds[turns.warm_up :][: turns.timed])
        objection = models.objection()
        possible = turns.contenders if turns else self._variants(CHOICES["algorithm"])
        refused = [as_code(p) for p in {*possible, models.home} if p and not models.can_take(p)]
        return _Note(
            rank(), host_name(), models.device.type == "cpu", models.warm_up, self._counter.most,
            objection, models.objection_to_stock(), as_code(models.home), refused,
            {} if turns else models.names(), models.absent(), seconds, self._peak_bytes,
        )  # fmt: skip

    def _variants(self, algorithms: Sequence[Any]) -> list[ReducePolicy]:
        """A policy for each algorithm, and the job's own with an exact wire.

        All keep the job's kernels and `watch`, since it will go on using those.
        """
        own = dataclasses.replace(self._models.home, wire="exact", seed=0)
        found = [ReducePolicy(each, own.kernels, watch=own.watch) for each in algorithms]
        return [*dict.fromkeys([*found, own])]

    def _conclude(self, lists: list[Any]) -> _Outcome:
        """Combine the notes of all ranks. Only the last rank to arrive calls this."""
        notes = sorted((_Note(*each) for each in lists), key=lambda note: note.rank)
        refused = {code for note in notes for code in note.refused}
        objections = [note.objection for note in notes]
        if not _agree([note.names for note in notes]):
            objections += ["ranks that reduce together have not all run the same models"]
        if len({note.home for note in notes}) > 1:
            objections += ["the script gives its ranks different policies"]
        to_stock = [note.objection_to_stock for note in notes]
        if not _agree([note.absent for note in notes]):
            to_stock += ["FSDP2's ranks use different parameters, which stock reduces wrongly"]
        policies = []
        if self._turns is None:
            hosts, on_cpu = Hosts([n.host for n in notes]), all(n.on_cpu for n in notes)
            wanted = self._variants([each.algorithm for each in exact_policies(hosts, on_cpu)])
            policies = [dataclasses.asdict(p) for p in wanted if as_code(p) not in refused]
        else:
            objections += to_stock if None in self._turns.contenders else []
            objections += [f"the model can no longer be reduced with {p}" for p in sorted(refused)]
        return _Outcome(
            notes[0].rank, max(n.steps for n in notes), max(n.warm_up for n in notes),
            next(filter(None, objections), ""), next(filter(None, to_stock), ""),
            not any(note.home in note.refused for note in notes), policies,
            max((n.seconds for n in notes if n.seconds is not None), default=None),
            max((n.peak_bytes for n in notes if n.peak_bytes is not None), default=None),
        )  # fmt: skip

    def _follow(self, outcome: _Outcome) -> None:
        """Begin the next turn, or end the comparison. Every rank does the same."""
        self._speaker, self._misses, self._seconds, self._peak_bytes = outcome.speaker, 0, [], None
        objection, turns = outcome.objection, self._turns
        if turns is not None and outcome.seconds is not None and not objection:
            before = turns.rounds
            turns.finish_turn(outcome.seconds, outcome.peak_bytes)
            if before < turns.rounds < ROUNDS:
                self._say(f"has run {turns.rounds} of {ROUNDS} rounds, at step {outcome.steps}.")
        if turns is None and not objection and len(self._contenders(outcome)) < 2:
            objection = "the model can be reduced in only one way"
        finished = turns is not None and turns.rounds == ROUNDS
        if not finished and outcome.steps >= MOST_STEPS:
            objection = objection or f"it may take no more than {MOST_STEPS} steps"
        if finished or objection:
            if outcome.can_return:
                self._models.put_under(self._models.home)
            self._end(f"has stopped, because {objection}." if objection else "has finished.")
        else:
            turns = turns or self._begin(outcome)
            self._models.put_under(turns.contender)
        gc.collect()  # the last turn's buffers

    def _contenders(self, outcome: _Outcome) -> list[ReducePolicy | None]:
        """Who takes turns, by the first meeting's outcome. The others are held to the first."""
        first = self._models.home if outcome.objection_to_stock else None
        return [*dict.fromkeys([first, *(ReducePolicy(**fields) for fields in outcome.policies)])]

    def _begin(self, outcome: _Outcome) -> Turns:
        if outcome.objection_to_stock:
            self._say(f"gives stock no turn, because {outcome.objection_to_stock}.")
        contenders = self._contenders(outcome)
        # The last step is spare, because the limit ends it at the first of its optimisers.
        self._turns = Turns(contenders, outcome.warm_up, MOST_STEPS - 1 - outcome.steps)
        names = ", ".join(map(label, contenders))
        self._say(f"gives the next {self._turns.steps} steps in turns to {names}.")
        return self._turns

    def _miss(self, reason: str) -> None:
        """Try again at the next step, unless that has failed too often."""
        self._misses += 1
        if self._misses >= MOST_MISSES:
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        """End without a meeting. The reduction must then stay as it is."""
        assert self._meetings is not None
        with contextlib.suppress(RuntimeError):  # if the store has gone, the others find that too
            self._meetings.end(reason)
        self._end(f"has stopped, because {reason}.")

    def _end(self, headline: str) -> None:
        self._ended, self._meetings = True, None
        self._hooks.close()
        lines, models = [headline, *self._report()], self._models
        if models:
            lines += [f"Training goes on under {label(models.policy)}."]
        if models and models.policy != models.home:
            lines[-1] += f" To train under {as_code(models.home)}, restart without --compare."
        self._say("\n".join(lines))

    def _report(self) -> list[str]:
        spell = argument_for if self._models.scripted else command_for
        return self._turns.report(spell) if self._turns else []

    def _at_exit(self) -> None:
        if not (steps := self._counter.most):
            self._say(
                "has no result, because no optimiser stepped the model after a backward. "
                "Call shardsync.compare(model, step) instead."
            )
            return
        lines = self._report()
        advice = f"It has no result yet, and needs up to {MOST_STEPS} steps."
        self._say(
            "\n".join([f"was cut short, as the job ended at step {steps}.", *(lines or [advice])])
        )

    def _say(self, text: str) -> None:
        say(f"shardsync run --compare {text}", self._speaker)


def _agree(by_rank: Sequence[Digests]) -> bool:
    """Whether each digest that any rank has is also held by all of its peers."""
    counts = collections.Counter((key, *entry) for each in by_rank for key, entry in each.items())
    return all(count == size for (_, size, _), count in counts.items())
