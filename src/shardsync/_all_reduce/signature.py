"""What all ranks' calls of `all_reduce` must have in common, and how the ranks check that.

A rank cannot tell from its own list whether the others have passed a new one. If only new lists
were compared, one rank could be comparing while another is sending data. So every call begins with
the same small message, a digest of the signature, and nothing else is sent unless all are equal.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._comm import peer, streams
from .._comm.buffers import BufferPool
from .._comm.peer_memory import Unavailable
from .._comm.transport import GroupTransport, Transport
from .._plan.agreement import gather
from .._plan.axis import Axis
from .._plan.policy import ReducePolicy, as_code
from .._plan.topology import choose_transport
from .._torch.tensors import assert_async
from .integers import CARRIERS

_INEXACT = {
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128,
}  # fmt: skip
_SUMMABLE = _INEXACT | CARRIERS.keys()
_DIFFERENT = "shardsync: the ranks' calls of all_reduce differ."
_CURE = "Pass the same shapes and dtypes in the same order, and the same op and policy, on all."


class Signature(NamedTuple):
    """All that shapes the messages of a call. Strides may differ between ranks, so it has none."""

    policy: ReducePolicy
    average: bool
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[torch.Size, ...]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], policy: ReducePolicy, average: bool) -> "Signature":
        """Raises `TypeError` for a dtype that cannot be summed, or with `average` divided."""
        dtypes = tuple([tensor.dtype for tensor in tensors])
        if not (allowed := _INEXACT if average else _SUMMABLE).issuperset(dtypes):
            number, dtype = next(pair for pair in enumerate(dtypes) if pair[1] not in allowed)
            problem = "which all_reduce cannot sum. Convert it to a wider dtype first."
            if dtype in CARRIERS:
                problem = "which cannot hold a mean exactly. Reduce it with op=ReduceOp.SUM."
            raise TypeError(f"tensors[{number}] has the dtype {dtype}, {problem}")
        return Signature(policy, average, dtypes, tuple([tensor.shape for tensor in tensors]))

    def describe(self) -> list[str]:
        tensors = enumerate(zip(self.dtypes, self.shapes))
        return [
            f"op={'AVG' if self.average else 'SUM'}",
            f"reduce={as_code(self.policy)}",
            *(f"tensors[{n}] of {dtype} and shape {tuple(shape)}" for n, (dtype, shape) in tensors),
            "no more tensors",
        ]

    def digest(self) -> int:
        """62 bits that are equal on ranks whose signatures are."""
        text = "\n".join(self.describe()).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") >> 2


class SignatureCheck:
    """Compares the signatures of the ranks of `axis`. Making it is collective, and blocks the host.

    The policy is part of what is compared, so it has no say in how the digests travel.
    """

    def __init__(self, axis: Axis, pool: BufferPool) -> None:
        self._axis, self._queued = axis, streams.has_streams(axis.device)
        self._transport: Transport = GroupTransport(axis, pool)
        if choose_transport("auto", axis.backend, axis.device.type, axis.hosts).name == "peer":
            with contextlib.suppress(Unavailable):
                (lane := peer.peers_of(pool, axis).lane("signature")).reserve(torch.int64.itemsize)
                self._transport = peer.PeerTransport(lane, pool, tag=0)

    def require_equal(self, signature: Signature, digest: int, new: bool) -> None:
        """Raise on every rank unless all have the same `signature`. Collective.

        `new` says that this rank has no plan for it yet. Reading the digests would make the host
        wait for a GPU, so there a rank that does have a plan leaves the comparison to the device.
        """
        axis, transport, own = self._axis, self._transport, digest << 1 | new
        if axis.backend == "fake":
            return
        parts = transport.gather(transport.allocate((1, 1), torch.int64).fill_(own))
        words = torch.cat(tuple(parts))
        transport.release(parts)
        if self._queued and not new:
            assert_async(words.eq(own).all(), f"{_DIFFERENT} {_CURE}")
        elif (found := [word for (word,) in words.tolist()]).count(own) < len(found):
            raise RuntimeError(f"{_DIFFERENT} {self._difference(signature, found)} {_CURE}")

    def _difference(self, signature: Signature, words: Sequence[int]) -> str:
        """It asks the ranks for the details only if all of them have read the `words`."""
        axis, other = self._axis, next(rank for rank, word in enumerate(words) if word != words[0])
        first, second = axis.ranks[0], axis.ranks[other]
        if not self._queued or all(word & 1 for word in words):
            lines = gather(axis, signature.describe() if axis.rank in (0, other) else [])
            for ours, theirs in zip(lines[0], lines[other]):
                if ours != theirs:
                    return f"Where rank {first} has {ours}, rank {second} has {theirs}."
        return f"Rank {first}'s is not the same as rank {second}'s."
