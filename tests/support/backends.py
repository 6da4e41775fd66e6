"""Planning as for another backend, while gloo does the sending."""

import contextlib
from unittest import mock

from shardsync._comm import transport
from shardsync._torch import c10d as groups


@contextlib.contextmanager
def as_nccl():
    """Plan as on NCCL, and send on gloo. Gives the cap of each group that is asked for."""
    caps, make = {}, groups.own_group

    def own_group(ranks, purpose, like, device, max_channels, scope):
        caps[purpose] = max_channels
        with mock.patch.object(groups, "backend_name", lambda *_: "gloo"):
            return make(ranks, f"{purpose} as nccl", like, device)

    transport._connected.clear()
    with mock.patch.multiple(groups, backend_name=lambda *_: "nccl2", own_group=own_group):
        yield caps
