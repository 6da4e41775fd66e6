"""`enable` and `disable`: taking over every model of the process."""

import atexit
import contextlib
import functools
import logging
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._ddp import attached, ddp_watcher, model_hooks
from .._ddp.ddp_hook import ddp_hook
from .._fsdp.api import is_decided
from .._plan.policy import DEFAULT, Reduce, ReducePolicy, as_code, as_policy, logger
from .._torch import first_forward
from .._torch.autograd import compiled_autograd_is_on
from .._torch.fsdp_group import groups_of
from .._torch.tensors import refuse_fake_mode
from .._torch.version import check_version
from .attachment import Parts, attach_parts, warn_of_unreduced
from .foreign import ForeignModels

# Called for each model that is seen, with None if shardsync reduces it, or else its description.
Report = Callable[[str | None], object]
# Called with each model that shardsync reduces, just before its first forward. That is an FSDP2
# root or a DDP, whether `enable` took it or the script attached it. A model without FSDP2 that the
# script replicates comes at that moment.
Follower = Callable[[nn.Module], object]


class _Switch:
    """The state of `enable` in this process. It is on while `policy` is set."""

    def __init__(self) -> None:
        self.policy: ReducePolicy | None = None
        self.paused = False  # while `compare` runs its trials
        self.touched = False  # whether the script has called `enable` or `disable` itself
        self.listeners = contextlib.ExitStack()  # closing it removes all that `enable` installed
        self.rank = int(os.environ.get("RANK", 0))
        self.seen: dict[str | None, None] = {}  # all that was reported, for the message at exit
        self.report_to_run: Report | None = None  # under `shardsync run`, which gives that message
        self.followers: Sequence[Follower] = ()  # for the flags of `shardsync run`
        self.on_forward: list[Callable[[], object]] = []  # see `before_each_forward`
        self.taken: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._expected: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # DDPs yet to run

    def expect(self, ddp: DistributedDataParallel) -> None:
        """Watch a new DDP already, in case the script only ever calls `ddp.module`."""
        if self.policy is not None and not self.paused:
            with contextlib.suppress(ValueError, RuntimeError):  # `take` will say why
                refuse_fake_mode()
                attached.check_attachable(ddp, self.policy)
                ddp_watcher.watch(ddp)
                self._expected.add(ddp)

    def expect_none(self) -> None:
        """Stop watching the DDPs that were built under `enable` but never taken."""
        for ddp in list(self._expected):
            self._stop_expecting(ddp)

    def _stop_expecting(self, ddp: nn.Module) -> None:
        """Stop watching `ddp` unless it has been attached.

        The watcher cannot see stock's all-reduce, and so would warn of every step.
        """
        if isinstance(ddp, DistributedDataParallel) and attached.state_of(ddp) is None:
            ddp_watcher.unwatch(ddp)
        self._expected.discard(ddp)

    def take(self, model: nn.Module) -> bool:
        """Attach `model` if that is possible, and return False if it should be offered again.

        A model that the script has attached or detached itself stays as it is.
        """
        if self.policy is None or self.paused:
            return False
        self.rank = dist.get_rank()
        if isinstance(model, DistributedDataParallel):
            ours = attached.state_of(model) is not None
            parts = Parts([], [] if ours or model in attached.left_to_stock else [model], [])
            what = f"{type(model.module).__name__} from DDP"
        else:
            groups = groups_of(*model.modules())
            ours = any(group.hooks for group in groups)
            parts = Parts([group for group in groups if not is_decided(group)], [], [])
            count = len(parts.groups or groups)
            what = f"{type(model).__name__} from FSDP2, in {count} parameter groups"
        if any(parts) and self._attach(parts, self.policy, what):
            self.taken.add(model)
            warn_of_unreduced(model)
            if self.rank == 0:
                _say(f"shardsync has taken over {what}, with {as_code(self.policy)}")
            ours = True
        self._stop_expecting(model)
        self._report(None if ours else what)
        for follow in self.followers if ours else ():
            follow(model)
        return True

    def note_replicated(self, model: nn.Module) -> None:
        """Pass on a model that the script has replicated. If it is sharded too, `take` does so."""
        if self.followers and not groups_of(*model.modules()):
            self._report(None)
            for follow in self.followers:
                follow(model)

    def listen_to_replicated(self) -> None:
        """Hear of replicated models and of their forwards, until `listeners` is closed."""
        model_hooks.on_new_model.append(self.note_replicated)
        self.listeners.callback(model_hooks.on_new_model.remove, self.note_replicated)
        model_hooks.on_forward.append(self.note_forward)
        self.listeners.callback(model_hooks.on_forward.remove, self.note_forward)

    def note_forward(self) -> None:
        """Call what `before_each_forward` was given. A callback may remove itself."""
        for callback in tuple(self.on_forward):
            callback()

    def leave(self, what: str, reason: str) -> None:
        """Say that a model of another library, described by `what`, is not taken over."""
        self._report(what)
        if (dist.get_rank() if dist.is_initialized() else self.rank) == 0:
            warnings.warn(f"shardsync has not taken over {what}: {reason}", stacklevel=1)

    def give_way(self, ddp: DistributedDataParallel, hook: object) -> None:
        """Detach a DDP that `enable` took, because the script now registers a hook of its own.

        DDP takes only one communication hook, and the script's may come after a forward.
        """
        if ddp in self.taken and attached.state_of(ddp) is not None:
            self.taken.discard(ddp)
            attached.detach(ddp)
            if hook is not ddp_hook:
                _warn(f"{type(ddp.module).__name__} from DDP", "it has a communication hook now")

    def _attach(self, parts: Parts, policy: ReducePolicy, what: str) -> bool:
        if compiled_autograd_is_on():
            _warn(what, "it does not run under compiled autograd")
            return False
        try:
            attach_parts(parts, policy)
        except (ValueError, RuntimeError) as error:
            _warn(what, str(error))
            return False
        return True

    def _report(self, left: str | None) -> None:
        if left not in self.seen and self.report_to_run is not None:
            self.report_to_run(left)
        self.seen[left] = None


_switch = _Switch()


def enable(reduce: Reduce = DEFAULT) -> None:
    """Take over every FSDP2 or DDP model of this process at its next forward, as `attach` would.

    Call it on every rank. A model that cannot be taken is left to stock, with a warning. One that
    you attach or detach yourself stays as it is. Rank 0 logs each model that is taken, and warns at
    exit if there was none. It also warns of FSDP1, SimpleFSDP and DeepSpeed models, which cannot be
    taken, at their first optimiser step.

    Args:
        reduce: The `shardsync` module for the default policy, or a `ReducePolicy`. A second call
            changes it for the models that have not run yet.

    Raises:
        TypeError: If `reduce` is neither.
        RuntimeError: If the installed torch is untested, or lacks a method that must be replaced.
    """
    policy = as_policy(reduce, "To end it, call shardsync.disable().")
    check_version()
    if _switch.policy is None:
        _switch.listeners.callback(
            first_forward.listen(
                _switch.take, _switch.expect, _switch.give_way, _switch.note_forward
            )
        )
        _switch.listen_to_replicated()
        _switch.listeners.callback(_switch.expect_none)
        _switch.listeners.callback(ForeignModels(_switch.leave).remove)
        atexit.register(_warn_if_unused)
    _switch.policy, _switch.touched = policy, True


def disable() -> None:
    """End `enable`. The models that it has taken stay attached until you `detach` them.

    It takes no arguments and raises nothing, also if `enable` was never called.
    """
    _switch.listeners.close()
    _switch.policy, _switch.touched = None, True
    atexit.unregister(_warn_if_unused)


def enable_for_run(
    policy: ReducePolicy, report: Report, followers: Sequence[Follower] = ()
) -> None:
    """`enable` for `shardsync run`, unless the script has already set the switch itself.

    The command gives one message at exit for all of its processes, so each model goes to `report`.
    """
    if not _switch.touched:
        enable(policy)
    _switch.report_to_run, _switch.followers = report, followers
    for each in _switch.seen:
        report(each)


def has_taken(model: nn.Module) -> bool:
    """Whether it was `enable` that attached `model`, and not the script."""
    return model in _switch.taken


def before_each_forward(callback: Callable[[], object]) -> Callable[[], None]:
    """Call `callback` before every forward of an FSDP2 root, a DDP or a replicated model.

    That holds while `enable` is in force. Unlike a hook on the model, it is not compiled, copied or
    pickled. Returns what removes it.
    """
    _switch.on_forward.append(callback)
    return functools.partial(_switch.on_forward.remove, callback)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Take no model in this block."""
    was, _switch.paused = _switch.paused, True
    try:
        yield
    finally:
        _switch.paused = was


def _warn(what: str, reason: str) -> None:
    warnings.warn(
        f"shardsync has not taken over {what}, which is left to stock: {reason}", stacklevel=1
    )


def _say(line: str) -> None:
    """Log `line` so that it shows even if logging is not set up, or is left at warnings."""
    if logger.level == logging.NOTSET:
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    if logger.hasHandlers():
        logger.info(line)
    elif logger.isEnabledFor(logging.INFO):
        print(line, file=sys.stderr, flush=True)


def _warn_if_unused() -> None:
    rank = dist.get_rank() if dist.is_initialized() else _switch.rank
    if rank != 0 or None in _switch.seen or _switch.report_to_run is not None:
        return
    if left := "; ".join(filter(None, _switch.seen)):
        logger.warning(f"shardsync was enabled, but took over nothing. It did not take {left}.")
    else:
        logger.warning(
            "shardsync was enabled, but took over nothing: it saw no FSDP2 or DDP model run in "
            "this process. If the ranks are other processes, they need `shardsync run`, or a call "
            "to shardsync.enable() of their own."
        )
