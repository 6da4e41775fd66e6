"""One backward pass of a replicated model: gradients arrive, buckets fill and leave in order."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from shardsync_kernels import twin

from .._core import capture
from .._core.context import Context, Scratch
from .batches import Flight, Gradients
from .comm_hook import GradBucket
from .differentiable import differentiable_mean
from .member import Member
from .sparse import as_sparse, sparse_mean

if TYPE_CHECKING:
    from .replica import Replica


class Round:
    def __init__(self, replica: "Replica", ordered: bool) -> None:
        """`ordered` is whether an earlier round has noted the order in which gradients come."""
        self._replica, self._plan = replica, replica.plan
        self._create_graph = torch.is_grad_enabled()
        self.arrivals: dict[Member, None] = {}
        self._taken: dict[Member, torch.Tensor | None] = {}  # until their bucket leaves
        self._again: set[Member] = set()  # reached twice, as under reentrant checkpointing
        self._waiting: Member | None = None
        self._missing = [len(batch.members) for batch in self._plan.batches]
        self._flights: list[Flight | None] = []  # None once `.grad` has the result
        self.present: set[Member] = set()  # those whose gradient has left
        self._shared: list[tuple[Member, torch.Tensor]] = []
        self._finishing = self._spoiled = False
        self._sent_early = self._count_early(ordered)
        # Nothing happens until backward ends, so arrivals need not be reported.
        self.passive = ordered and not self._sent_early and replica.stepper is None

    def _count_early(self, ordered: bool) -> int:
        """How many buckets may leave while backward runs."""
        replica, count = self._replica, len(self._plan.batches)
        # A first use uploads tables, loads kernels and connects peers, which all block the host.
        if self._create_graph or not (ordered or replica.lane.threaded):
            return 0
        if not replica.lane.threaded or replica.hook is not None:
            return count
        # A change of thread does not pay for the last bucket, nor for a model that fits in one.
        fits = self._plan.nbytes <= replica.bucket_bytes and replica.stepper is None
        return 0 if fits else max(count - 1, 0)

    def arrive(self, parameter: nn.Parameter) -> None:
        if self._waiting is not None:
            self._after_hooks()
        if (member := self._plan.by_id.get(id(parameter))) is None:
            return
        if self._replica.stepper is not None and parameter.grad is not None:
            self._replica.stepper.admit([parameter])
        again = member in self.arrivals
        self.arrivals[member] = None
        if self._create_graph or member.sparse:
            return
        if again and self._sent_early:
            self._again.add(member)
        elif len(parameter._post_accumulate_grad_hooks) > 1 and parameter.grad is not None:
            self._waiting = member  # the user's hooks run after this one, and expect a `.grad`
        elif self._sent_early:
            self._take(member)

    def finish(self) -> None:
        if self._waiting is not None:
            self._after_hooks()
        self._finishing = True
        if self._create_graph:
            self._finish_differentiably()
            return
        replica, batches, sparse = self._replica, self._plan.batches, self._plan.sparse
        flagged = replica.hook is None and not sparse
        in_place = flagged and self.passive and replica.lane.threaded and not self._spoiled
        seconds = {member: member.take() for member in self._again}
        for batch in batches[len(self._flights) :]:
            if in_place and batch.reduce_in_place():
                self._flights.append(None)
            else:
                self._launch_next()
        pairs = list(zip(batches, self._flights))
        for index in sorted({self._plan.batch_of[member] for member in seconds}):
            gradients = [*map(seconds.get, batches[index].members)]
            pairs.append((batches[index], self._launch(index, gradients)))

        replica.lane.join()
        results = [(batch.members, flight.result()) for batch, flight in pairs if flight]
        if not flagged:
            rows = [member.take() for member in sparse]
            results.append((sparse, [*map(self._reduce_sparse, sparse, rows)]))
            self._note_present(sparse, rows)
            anywhere = self._present_anywhere()
            results = [
                (members, [g if anywhere[m] else None for m, g in zip(members, gradients)])
                for members, gradients in results
            ]
        if not self._spoiled:
            for members, means in results:
                self._give(members, means)
            self._restore_shared()

    def spoil(self) -> bool:
        """After a failure, make NaN of what is still to be sent, and keep no result.

        Finishing then keeps the ranks in step, and none takes this rank's part for a gradient.
        False if it cannot be finished: a hook may keep state, or be what failed.
        """
        if self._finishing or self._create_graph or self._replica.hook is not None:
            self._replica.lane.join()
            return False
        self._spoiled, self._waiting, self._again = True, None, set()
        for batch in self._plan.batches[len(self._flights) :]:
            for member in batch.members:
                self._taken[member] = torch.full_like(
                    member.parameter, torch.nan, dtype=member.dtype
                )
        return True

    def _after_hooks(self) -> None:
        member, self._waiting = self._waiting, None
        assert member is not None
        if member.parameter.grad is None:
            raise RuntimeError(
                f"a post-accumulate-grad hook removed the gradient of {member.name} before it was "
                "reduced. To step during backward, use shardsync.step_in_backward."
            )
        if self._sent_early:
            self._take(member)

    def _take(self, member: Member) -> None:
        self._taken[member] = member.take()
        self._replica.lane.note_producer()
        index = self._plan.batch_of[member]
        self._missing[index] -= 1
        if self._missing[index]:
            return
        batches, flights = self._plan.batches, self._flights
        # Learning blocks the host, which is safe only once backward has ended.
        while (
            len(flights) < self._sent_early
            and not self._missing[len(flights)]
            and batches[len(flights)].bucket.learned
        ):
            self._launch_next()
            if self._replica.stepper is not None:
                self._step_finished()

    def _launch_next(self) -> None:
        index = len(self._flights)
        members, taken = self._plan.batches[index].members, self._taken
        gradients = [taken.pop(member) if member in taken else member.take() for member in members]
        self._note_present(members, gradients)
        flight = self._launch(index, gradients)
        self._flights.append(flight)
        if flight.shared and self._replica.stepper is None:
            self._shared += [(members[i], gradient) for i, gradient in flight.shared.items()]

    def _launch(self, index: int, gradients: Gradients) -> Flight:
        replica, batch = self._replica, self._plan.batches[index]
        if not batch.bucket.learned:
            replica.lane.join()  # the lane and this thread share groups
            batch.bucket.learn(gradients)
        if replica.hook is not None:
            last = index == len(self._plan.batches) - 1 and not self._plan.sparse
            return replica.hook.launch(batch, gradients, index, last)
        return batch.launch(gradients, replica.lane, replica.stepper is not None, self._finishing)

    def _step_finished(self) -> None:
        for index, flight in enumerate(self._flights):
            if flight is not None and (gradients := flight.early()) is not None:
                self._flights[index] = None
                with self._replica.lane.following():
                    self._give(self._plan.batches[index].members, gradients)

    def _give(self, members: Sequence[Member], gradients: Gradients) -> None:
        for member, gradient in zip(members, gradients):
            if gradient is not None:
                member.give(gradient)
        if self._replica.stepper is not None:
            pairs = zip(members, gradients)
            self._replica.stepper.step([m.parameter for m, g in pairs if g is not None])

    def _restore_shared(self) -> None:
        """A `.grad` that is a view of the user's own buffer stays one."""
        for member, original in self._shared:
            mean = member.parameter.grad
            if mean is not None:
                member.parameter.grad = original.copy_(mean)

    def _reduce_sparse(self, member: Member, local: torch.Tensor | None) -> torch.Tensor:
        replica, plan = self._replica, self._plan
        gradient = as_sparse(local, member.parameter)
        if replica.policy.watch:
            plan.sparse_watch[member] = twin.holds_nonfinite(gradient.values())
        if replica.hook is None:
            for axis in member.entry.marked:
                gradient = sparse_mean(gradient, axis) * axis.size
            return sparse_mean(gradient, replica.axis)
        index = len(plan.batches) + plan.sparse.index(member)
        bucket = GradBucket(index, gradient, [member], last=member is plan.sparse[-1])
        return replica.hook.wait(replica.hook.call(bucket), gradient)

    def _note_present(self, members: Sequence[Member], gradients: Gradients) -> None:
        self.present.update([m for m, gradient in zip(members, gradients) if gradient is not None])

    def _present_anywhere(self) -> dict[Member, bool]:
        """For reductions that carry no flags."""
        replica, members = self._replica, self._plan.members
        presence, here = replica.presence, [member in self.present for member in members]
        flags = presence.flags(here, torch.float32, replica.axis.device).clone()
        marked = {axis: None for member in members for axis in member.entry.marked}
        for axis in (replica.axis, *marked):
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=axis.group)
        return dict(zip(members, presence.anywhere(here, flags)))

    def _finish_differentiably(self) -> None:
        replica, members = self._replica, self._plan.members
        if replica.hook is not None or replica.stepper is not None:
            raise RuntimeError(
                "backward(create_graph=True) needs a .grad that can be differentiated, which a "
                "communication hook or step_in_backward cannot give. Use one or the other."
            )
        capture.refuse("backward(create_graph=True)", "Run that step eagerly.")
        with torch.enable_grad():
            taken = [member.take() for member in members]
            self._note_present(members, taken)
            anywhere = self._present_anywhere()
            used = [(m, m.resolve_now(g).to_dense()) for m, g in zip(members, taken) if anywhere[m]]
            context = Context(replica.policy, Scratch(replica.axis.device), f"{replica.rounds}")
            means = differentiable_mean([g for _, g in used], context, replica.second_order_axis)
            for (member, _), mean in zip(used, means):
                member.give(mean if member.order is None else member.empty().copy_(mean))
