"""The header of a round: what each rank tells the others along with its gradients."""

from typing import NamedTuple


class Header(NamedTuple):
    """The flags by which a rank asks all ranks to do something at the end of a round.

    A rank sends its own flags. In the header that it reads back, a flag is true if any rank set it.
    Every bucket carries a header, but the ranks act only on that of the last bucket. That one
    leaves after backward has ended, so it describes the whole backward.
    """

    # The rank has been reset after a failure, and sends zeros in place of its gradients.
    failed: bool = False
    # The rank has gradients that this round could not send, or the plan no longer fits its model.
    changed: bool = False
    # The backward was started inside `model(...)`, so the step's main backward is still to come.
    inside_forward: bool = False
    # The rank has found new parameters before a forward. Its round belongs to no backward.
    adopting: bool = False
    # The round belongs to a backward. Together with `adopting`, it shows that the models differ.
    training: bool = False
    # Whether an optimiser has stepped since the rank's last round. There is a flag for each answer,
    # so both arrive set if the ranks disagree. See `lockstep.py`.
    stepped: bool = False
    not_stepped: bool = False
    # The first rank's module buffers are to be broadcast after this round.
    buffers_due: bool = False
