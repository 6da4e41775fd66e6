"""The header of a round: what each rank tells the others along with its gradients."""

from typing import NamedTuple


class Header(NamedTuple):
    """As it is sent, this rank's own state. As it is read, each field is true if any rank's was.

    It rides in every bucket's flags. The last bucket leaves when backward has ended, and its header
    reaches every rank, so that is the one on which all act together.
    """

    failed: bool = False  # backward raised, and zeros stand in for the rest of the gradients
    changed: bool = False  # gradients were left behind, or the buckets no longer fit the model
    inside_forward: bool = False  # so the step's own backward is still to come
    adopting: bool = False  # no backward at all: the model has new parameters
    training: bool = False  # the opposite
    stepped: bool = False  # an optimiser has stepped the model since the last round
    not_stepped: bool = False
    buffers_due: bool = False
