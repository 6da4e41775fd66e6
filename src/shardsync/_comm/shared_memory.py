"""Peer memory on the CPU: anonymous files, passed between the ranks over Unix sockets.

A file from `memfd_create` has no name. So a killed job leaves nothing behind, no other user can
open it, and a container's small /dev/shm is no limit. The sockets also make the barrier: a rank
sleeps while it waits, and hears at once of a peer that has died.
"""

import contextlib
import mmap
import os
import secrets
import socket
import struct
import sys
import time
import weakref
from collections.abc import Iterator

import torch

from .._plan.agreement import gather
from .._plan.axis import Axis
from .._torch import c10d
from .peer_memory import vote

_WORD = struct.Struct("q")
_CREDENTIALS = struct.Struct("iII")  # process, user and group


class SharedMemory:
    """Implements `PeerMemory`, which documents the methods."""

    frees, broken = True, False

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._peers: dict[int, socket.socket] = {}
        self._close = weakref.finalize(self, _close, self._peers)
        self._failure = ""  # the message with which every barrier raises once one has failed
        _live.add(self)
        with contextlib.ExitStack() as stack:
            listener = vote(axis, lambda: stack.enter_context(self._listen()))
            names = gather(axis, listener.getsockname())
            vote(axis, lambda: self._call(names))
            vote(axis, lambda: self._answer(listener))

    def map(self, nbytes: int) -> list[torch.Tensor]:
        with contextlib.ExitStack() as stack:
            own = vote(self._axis, lambda: stack.enter_context(_segment(nbytes)))
            files = {self._axis.rank: [own]}
            for _, peer in self._each_peer():
                socket.send_fds(peer, [_WORD.pack(nbytes)], [own])
            for rank, peer in self._each_peer():
                files[rank] = socket.recv_fds(peer, _WORD.size, 1, socket.MSG_CMSG_CLOEXEC)[1]
                for file in files[rank]:
                    stack.callback(os.close, file)
            return vote(self._axis, lambda: [_mapped(files[r], nbytes) for r in sorted(files)])

    def barrier(self, tag: int) -> None:
        if self._failure:
            raise RuntimeError(self._failure)
        word, heard, rank = _WORD.pack(tag), set(), self._axis.rank
        try:
            for rank, peer in self._peers.items():  # noqa: B007 (it names the culprit)
                peer.send(word, socket.MSG_NOSIGNAL)
            for rank, peer in self._each_peer():  # noqa: B007
                heard.add(peer.recv(_WORD.size))
                if b"" in heard:
                    raise ConnectionResetError
        except BaseException as error:
            self._give_up(self._axis.ranks[rank], error)
            if isinstance(error, OSError):
                raise RuntimeError(self._failure) from None
            raise
        if heard != {word}:
            raise RuntimeError(
                f"shardsync: ranks {list(self._axis.ranks)} are reducing different buckets at the "
                "same time. Every rank must run backward through the same modules, as often. "
                "If only some ranks accumulate over microbatches, use algorithm='native'."
            )

    def _give_up(self, rank: int, error: BaseException) -> None:
        """Mark this memory as broken after a failed barrier, and close the sockets.

        A barrier that was left half done cannot be repeated. Closing makes the peers fail at once
        too.
        """
        if isinstance(error, TimeoutError):
            what = f"timed out after {self._timeout():g} s waiting for rank {rank}"
        elif isinstance(error, OSError):
            what = f"lost its connection to rank {rank}, which has closed it or died"
        else:
            what = "was interrupted"
        self._failure = f"shardsync: a reduction over shared memory {what}. Restart the job."
        self.broken = True
        self._close()

    def _timeout(self) -> float:
        return c10d.timeout_of(self._axis.parent, self._axis.device).total_seconds()

    def _each_peer(self) -> Iterator[tuple[int, socket.socket]]:
        """Each peer's socket, set to give up when the group's timeout has passed in all."""
        deadline = time.monotonic() + self._timeout()
        for rank, peer in self._peers.items():
            peer.settimeout(max(deadline - time.monotonic(), 1e-3))
            yield rank, peer

    def _listen(self) -> socket.socket:
        if sys.platform != "linux":
            raise OSError("shared memory is used on Linux only")
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(f"\0shardsync-{secrets.token_hex(16)}")  # abstract, so it leaves no file
        listener.listen(self._axis.size)
        listener.setblocking(False)
        return listener

    def _call(self, names: list[bytes]) -> None:
        """Connect to the lower ranks. Equal host names do not prove that this can work."""
        for rank, name in enumerate(names[: self._axis.rank]):
            peer = self._peers[rank] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            peer.settimeout(self._timeout())
            if peer.connect_ex(name) or not _is_own_user(peer):
                raise OSError(
                    f"rank {self._axis.ranks[rank]} has the same host name, but is on another "
                    "machine, in another network namespace, or another user's"
                )
            peer.send(_WORD.pack(self._axis.rank))

    def _answer(self, listener: socket.socket) -> None:
        """Accept the higher ranks, which have all called by now."""
        while len(self._peers) < self._axis.size - 1:
            peer, _ = listener.accept()
            if _is_own_user(peer):
                peer.settimeout(self._timeout())
                self._peers[_WORD.unpack(peer.recv(_WORD.size))[0]] = peer
            else:
                peer.close()


_live: "weakref.WeakSet[SharedMemory]" = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    """Drop a forked child's copies of the sockets, which would hide its parent's death."""
    for memory in _live:
        memory._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)


def _is_own_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _close(peers: dict[int, socket.socket]) -> None:
    for peer in peers.values():
        peer.close()


@contextlib.contextmanager
def _segment(nbytes: int) -> Iterator[int]:
    file = os.memfd_create("shardsync")
    try:
        os.fchmod(file, 0o600)
        # Allocate now. Otherwise a lack of memory would kill the process later, with SIGBUS.
        os.posix_fallocate(file, 0, nbytes)
        yield file
    finally:
        os.close(file)


def _mapped(files: list[int], nbytes: int) -> torch.Tensor:
    if not files:
        raise OSError("a peer's segment did not arrive; raise the limit on open files")
    return torch.frombuffer(mmap.mmap(files[0], nbytes), dtype=torch.uint8)
