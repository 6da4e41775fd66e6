"""The public function `stats`."""

import warnings
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from .._reduce.ledger import Entry, Ledger
from .._tools.arguments import as_models, check_group, collective_device
from .._tools.reducers import ledgers_of
from .._torch import capture
from .channel import Channel
from .inventory import Inventory
from .reading import Reading
from .result import Stats
from .survey import Survey


class _Memory:
    """What `stats` keeps for a model. It lasts as long as the model does."""

    def __init__(self) -> None:
        self.inventory = Inventory()
        self.surveys: weakref.WeakKeyDictionary[dist.ProcessGroup, Survey]
        self.surveys = weakref.WeakKeyDictionary()


_memories: weakref.WeakKeyDictionary[nn.Module, _Memory] = weakref.WeakKeyDictionary()


@torch.no_grad()
def stats(
    model: nn.Module | Sequence[nn.Module], *, group: dist.ProcessGroup | None = None
) -> Stats:
    """What each rank gave to `model`'s gradient, and how long it worked and waited.

    Every rank of `group` must call it after a backward that syncs, and all get the same answer. It
    covers every microbatch since the last `zero_grad`. Call it before clipping, if you can. It
    makes one small all-reduce after the first call, and synchronises the host.

    Args:
        model: This rank's model, or its list of pipeline stages.
        group: The ranks that hold this model, in all its stages. By default they are all the ranks
            of the job.

    Returns:
        The figures. A rank is compared only with its data-parallel peers.

    Raises:
        TypeError: If `model` or `group` is not as above.
        ValueError: Unless the whole model is reduced with `ReducePolicy(watch=True)`, or if
            `group` lacks a rank that holds a part of it.
        RuntimeError: On every rank, if any has no finished reduction to report.
    """
    models = as_models(model)
    check_group(group)
    ledgers = list(dict.fromkeys(each for m in models for each in ledgers_of(m, "stats")))
    capture.refuse("stats", "Call it after the replay.")
    group = dist.group.WORLD if group is None else group
    assert group is not None
    memory = _memories.setdefault(models[0], _Memory())
    channel = _channel(group, models)
    families = memory.inventory.of(models, channel.ranks)
    survey = memory.surveys.setdefault(group, Survey(dist.get_world_size()))

    # A part of the model that has not run, or is frozen, has nothing to say.
    ledgers = [ledger for ledger in Ledger.current(ledgers) if ledger.parameters]
    if ledgers and all(ledger.complete for ledger in ledgers):
        reading = Reading(ledgers, _not_watched(models, ledgers))
    else:
        reading = Reading([])
    summary = survey.take(channel, families, reading)
    if summary.empty:
        raise RuntimeError(
            f"shardsync.stats: rank {summary.empty[0]} has no finished reduction of model to "
            "report. Call stats after a backward that syncs, and not after one under no_sync."
        )
    if summary.late:
        warnings.warn(
            "shardsync.stats was called after the gradient had been changed or freed, so this "
            "step's norm, norms and noise_scale are missing. From now on they are measured as "
            "backward ends, in every step. To spare that, call stats before clipping.",
            stacklevel=3,  # past the wrapper of `no_grad`
        )
    return summary.stats


def _not_watched(models: Sequence[nn.Module], ledgers: Sequence[Ledger]) -> list[Entry]:
    """The sums of squares of the gradients that shardsync has not reduced, such as ignored ones."""
    watched = set().union(*(ledger.parameters for ledger in ledgers))
    others = {id(p): p for model in models for p in model.parameters() if id(p) not in watched}
    return ledgers[0].measure_gradients(others.values())


def _channel(group: dist.ProcessGroup, models: Sequence[nn.Module]) -> Channel:
    device = collective_device(next((p for m in models for p in m.parameters()), None), group)

    def all_reduce(values: torch.Tensor) -> None:
        there = values.to(device)
        dist.all_reduce(there, group=group)
        values.copy_(there)

    ranks = sorted(dist.get_process_group_ranks(group))
    return Channel(ranks, ranks.index(dist.get_rank()), all_reduce)
