"""Putting a model under stock or under a policy for a while, and then back as it was."""

import collections
import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .._ddp import attached, ddp_watcher
from .._ddp.ddp_hook import HookState, ddp_hook
from .._ddp.intake import watch_ddp
from .._ddp.model_hooks import hook_model, unhook_model
from .._ddp.reducer import DDPReducer
from .._fsdp import api as sharded
from .._fsdp.root import RootState
from .._fsdp.trigger import trigger_of
from .._plan.agreement import union
from .._plan.policy import ReducePolicy
from .._plan.topology import Hosts
from .._torch import ddp as stock
from .._torch.fsdp_group import ParamGroup
from .attachment import Parts, check_detachable


class Trials:
    """Nothing that a trial sets up outlives it, so one trial's buffers burden no other's."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._finds_unused: dict[DDPReducer, bool] = {}

    @property
    def warm_up(self) -> int:
        """The steps before a steady one. DDP and `replicate` reorder their buckets after one."""
        return 2 if self.parts.wrappers or self.parts.replicated else 1

    def policies_in_use(self) -> list[ReducePolicy]:
        groups, wrappers, replicated = self.parts
        owners = [*map(sharded.reducer_of, groups), *map(attached.state_of, wrappers), *replicated]
        return list(dict.fromkeys(owner.policy for owner in owners if owner is not None))

    def check(self, policies: Sequence[ReducePolicy]) -> None:
        """Refuse, before anything is touched, what could not be tried or not be put back."""
        groups, wrappers, replicated = self.parts
        check_detachable(self.parts)
        if any(param.holds_gradient() for group in groups for param in group.params()):
            raise RuntimeError(
                "model holds gradients from no_sync. Call compare after the backward that syncs."
            )
        for ddp in wrappers:
            attached.check_detachable(ddp)
        for reducer in replicated:
            if reducer.hook_name is not None:
                raise ValueError("model has a communication hook, so no policy would be used")
            if any(isinstance(parameter, DTensor) for parameter in reducer.parameters()):
                raise ValueError(
                    "model is replicated and has DTensor parameters, which stock DDP cannot "
                    "reduce in place, so there is nothing to compare it with."
                )
        for policy in policies:
            for ddp in wrappers:
                attached.check_attachable(ddp, policy)
            for reducer in replicated:
                reducer.check_policy(policy)
            sharded.prepare(groups, policy)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Leave the model without its own attachment meanwhile."""
        with contextlib.ExitStack() as stack:
            for group in self.parts.groups:
                stack.callback(setattr, group, "sync", group.sync)
                stack.callback(RootState.put, group, RootState.take(group))
                if (trigger := trigger_of(group)) is not None:
                    stack.callback(trigger.install)
                    trigger.uninstall()
            for ddp in self.parts.wrappers:
                stack.callback(
                    _put_back, ddp, attached.state_of(ddp), ddp.require_forward_param_sync
                )
                stock.renew_reducer(ddp, finish_backward=False)
                ddp_watcher.unwatch(ddp)
                watch_ddp(ddp, None)
            for replica in self.parts.replicated:
                stack.callback(hook_model, replica)
                unhook_model(replica)
            yield

    @contextlib.contextmanager
    def under(self, policy: ReducePolicy | None) -> Iterator[None]:
        """Within `set_aside`. Leaving it takes no collective, since a step may have failed."""
        groups, wrappers, replicated = self.parts
        gc.collect()  # the last trial's buffers
        with contextlib.ExitStack() as stack:
            stack.push(functools.partial(_end_trial, groups))
            if policy is not None:
                sharded.install(groups, policy)
            for ddp in wrappers:
                stack.callback(stock.renew_reducer, ddp, finish_backward=False)
                stack.callback(ddp_watcher.unwatch, ddp)
                stack.callback(watch_ddp, ddp, None)
                if policy is not None:
                    attached.attach(ddp, policy)
            for replica in replicated:
                if policy is None:
                    stack.push(self._stock_for(replica))
                else:
                    hook_model(stand_in := replica.stand_in(policy))
                    stack.callback(unhook_model, stand_in)
            yield

    def find_unused(self, step: Callable[[], object]) -> None:
        """Learn whether DDP, in place of `replicate`, would need `find_unused_parameters`."""
        if not self.parts.replicated:
            return
        arrivals: collections.Counter[int] = collections.Counter()

        def count(parameter: nn.Parameter, _: object) -> None:
            arrivals[id(parameter)] += 1

        # List them first: once a stand-in owns the modules, `replica.parameters()` is empty.
        trainable = {
            replica: [p for p in replica.parameters() if p.requires_grad]
            for replica in self.parts.replicated
        }
        with self.under(ReducePolicy()), contextlib.ExitStack() as stack:
            for parameter in [each for found in trainable.values() for each in found]:
                stack.callback(parameter.register_hook(functools.partial(count, parameter)).remove)
            step()
        for replica, found in trainable.items():
            counts = {arrivals[id(parameter)] for parameter in found}
            self._finds_unused[replica] = True in union([replica.axis], {len(counts) > 1})

    def _stock_for(self, replica: DDPReducer) -> Callable[..., None]:
        _, bucket_bytes, buffers = replica.options
        hooked = stock.HookedDDP(
            replica.model, replica.axis.group, bool(buffers),
            bucket_cap_mb=min(bucket_bytes / 2**20, 2**20),
            find_unused_parameters=self._finds_unused[replica],
        )  # fmt: skip
        attached.known.add(hooked.ddp)  # for `no_sync`

        def remove(error_type: object, *_: object) -> None:
            attached.known.discard(hooked.ddp)
            hooked.remove()
            if error_type is None and not hooked.called:
                raise RuntimeError(
                    "step never calls the replicated model itself, so stock DDP would reduce "
                    "nothing. Call model(...), and not its forward or its submodules."
                )

        return remove


def _end_trial(groups: Sequence[ParamGroup], error_type: object, *_: object) -> None:
    for group in groups:
        if error_type is not None:
            group.abandon_iteration()
        for param in group.params():
            param.drop_gradient()
    for group in groups:
        if (trigger := trigger_of(group)) is not None:
            trigger.uninstall()
        RootState.take(group)


def _put_back(ddp: DistributedDataParallel, state: HookState | None, syncs_buffers: bool) -> None:
    ddp.require_forward_param_sync = syncs_buffers
    if state is not None:
        ddp.register_comm_hook(state, ddp_hook)
        ddp_watcher.watch(ddp)
        watch_ddp(ddp, state.policy)
    stock.forbid_backward(
        ddp,
        "shardsync.compare was called between this backward and its forward, so DDP cannot reduce "
        "it. Run the forward again, and call compare between two steps.",
    )


def exact_policies(hosts: Hosts, on_cpu: bool) -> list[ReducePolicy]:
    """The exact policies that are worth a trial on these hosts."""
    found = [ReducePolicy(), ReducePolicy("native")]
    if not on_cpu and hosts.even:  # there, `auto` is often `native` itself
        found.append(ReducePolicy("two_level" if hosts.nested else "exchange"))
    return found


def parts_of(models: Sequence[nn.Module]) -> Parts:
    by_kind = zip(*(Parts.of(model, "compare") for model in models))
    return Parts(*([part for parts in kind for part in parts] for kind in by_kind))
