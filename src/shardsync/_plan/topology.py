"""Which algorithm and transport a group should use, from its layout over hosts. Pure functions."""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

Op = Literal["reduce-scatter", "all-reduce"]

# Each peer of an exchange costs NCCL a connection and its buffers, so an exchange among more ranks
# than this goes in several rounds.
MAX_PEERS = 64
# An exchange's NCCL communicator is capped at this many channels. Going by NCCL's source, sends and
# receives need 16 to 32 of them to fill NVLink. `make gpu` tries other values.
MAX_CHANNELS = 16
# NCCL's buffers for one channel to one peer, outside torch's allocator. Estimated, not measured.
CHANNEL_BYTES = 12 * 2**20
# The backends and devices on which `auto` reads peer memory. A GPU belongs here once that has
# passed `make gpu` on a real card.
PEER_BY_DEFAULT = {("gloo", "cpu")}


class Hosts:
    """A group's ranks, by host. `rows[h]` lists the ranks on host `h`, in order."""

    def __init__(self, names: Sequence[Hashable]) -> None:
        by_name: dict[Hashable, list[int]] = {}
        for rank, name in enumerate(names):
            by_name.setdefault(name, []).append(rank)
        self.names = tuple(names)
        self.rows = [tuple(ranks) for ranks in by_name.values()]
        self.world = len(names)
        self.widest = max(map(len, self.rows))
        self.even = self.widest * len(self.rows) == self.world
        # The ranks that hold the same position on their hosts, in order.
        self.columns = [tuple(sorted(column)) for column in zip(*self.rows)]

    @property
    def nested(self) -> bool:
        """Whether there are two levels to speak of."""
        return len(self.rows) > 1 and self.widest > 1


class Load(NamedTuple):
    """A bucket's size, and the bytes that an element takes on each hop."""

    elements: int
    input_bytes: float  # on the first hop, where gradients are not yet summed
    reduce_bytes: float  # in the backend's own reduction, and on later hops
    narrow: float | None = None  # on a narrow wire
    op: Op = "reduce-scatter"


class Choice(NamedTuple):
    """An algorithm or a transport, and for `explain` why it was taken."""

    name: str
    reason: str


def link_bytes(algorithm: str, hosts: Hosts, load: Load, backend: str = "nccl") -> float:
    """Bytes sent over the slowest link: by one host, or by one rank if there is only one host."""
    world, count = hosts.world, len(hosts.rows)
    ring = (world - 1) / world  # a ring leaves each host once
    across = (count - 1) / count if count > 1 else ring
    first, later = (
        min(size, load.narrow or size) for size in (load.input_bytes, load.reduce_bytes)
    )
    gathers = load.op == "all-reduce"
    if algorithm == "native" and backend == "gloo":
        each = 2 * load.reduce_bytes * ring  # its reduce-scatter is an all-reduce
    elif algorithm == "native":
        # NCCL's all-reduce can use a tree of hosts; its reduce-scatter cannot.
        each = 2 * load.reduce_bytes * across if gathers else load.reduce_bytes * ring
    elif algorithm == "two_level" and hosts.nested:
        each = later * across * (2 if gathers else 1)
    else:
        flat = max(len(row) * (world - len(row)) for row in hosts.rows) / world or ring
        each = first * flat + (later * (flat if backend == "gloo" else ring) if gathers else 0)
    return load.elements * each


def choose(asked: str, backend: str, hosts: Hosts, load: Load, peer: bool = False) -> Choice:
    """The algorithm for a policy that has `asked` for one or for `auto`, and maybe for `peer`."""
    if (asked == "two_level" or peer) and not hosts.even:
        setting = "transport='peer'" if peer else "algorithm='two_level'"
        raise ValueError(
            f"{setting} needs the same number of ranks on every host, but the hosts have "
            f"{[len(row) for row in hosts.rows]}. Use {setting.split('=')[0]}='auto'."
        )
    if peer and asked == "exchange" and hosts.nested:
        raise ValueError(
            "transport='peer' cannot serve algorithm='exchange' across hosts. "
            "Use algorithm='auto' or 'two_level'."
        )
    if asked != "auto":
        return Choice(asked, "set in the policy")
    if peer and hosts.widest > 1:
        return Choice("two_level" if hosts.nested else "exchange", "to read peer memory")
    if backend == "gloo" and not hosts.nested:
        return Choice("exchange", "the default on gloo")
    if backend == "gloo":
        names = ["two_level", "exchange"] if hosts.even else ["exchange"]
        names += ["native"] * (not load.narrow and load.reduce_bytes >= 4)  # if it sums in fp32
        best = min(names, key=lambda name: link_bytes(name, hosts, load, backend))
        return Choice(best, "fewest bytes between hosts")
    if load.narrow:
        names = ["exchange", "two_level"] if hosts.nested and hosts.even else ["exchange"]
        best = min(names, key=lambda name: link_bytes(name, hosts, load))
        return Choice(best, "fewest bytes with a narrow wire")
    # An exchange sends fewer bytes for 16-bit gradients. But it needs a second communicator and a
    # receive buffer, and is not known to be quicker. `compare` finds the jobs in which it is.
    return Choice("native", f"the default on {backend}")


def choose_transport(asked: str, backend: str, device_type: str, hosts: Hosts) -> Choice:
    """For one hop of an exchange. Peer memory has yet to pass its probe."""
    if hosts.world == 1 or backend == "fake":
        return Choice("group", "nothing is sent")
    if len(hosts.rows) > 1:
        return Choice("group", "between hosts")
    if asked != "auto":
        return Choice(asked, "set in the policy")
    if (backend, device_type) in PEER_BY_DEFAULT:
        return Choice("peer", "the ranks share a host")
    return Choice("group", f"on {device_type}, peer memory is used only if asked for")


def exchange_memory(world: int) -> int:
    """What an exchange's NCCL communicator is expected to hold on each GPU."""
    return (world - 1) * MAX_CHANNELS * CHANNEL_BYTES
