"""Which optimisers may be stepped a few parameters at a time.

[Note: stepping in parts]
`step_in_backward` calls `step()` once for each bucket, with the groups narrowed to that bucket.
Buckets can differ from rank to rank. So the result equals one whole step only if the optimiser
treats each parameter by itself, and never communicates. No trial can prove that, because an
optimiser may do otherwise only in later steps or for large tensors. So it has to be known: from the
lists here, or from the optimiser's own word. Any other is stepped once, when backward ends.
"""

import contextlib
from collections.abc import Iterator, Mapping

from torch import nn, optim
from torch.distributed.tensor import DTensor

# These update each element by itself. A subclass may do anything, so it is not covered.
ELEMENTWISE = (
    optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD, optim.NAdam,
    optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, optim.SparseAdam,
)  # fmt: skip
# These update each parameter by itself, but need all of it, so they communicate if it is sharded.
PER_TENSOR = (optim.Adafactor, optim.Muon)
# The attribute by which any other optimiser says that it may be stepped in parts.
PROMISE = "steps_parameters_independently"


def why_not_in_parts(optimizer: optim.Optimizer) -> str:
    """Why `optimizer` must see all gradients at once, or an empty string if it need not."""
    kind = type(optimizer)
    if kind in PER_TENSOR:
        own = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return "it communicates" if any(isinstance(p, DTensor) for p in own) else ""
    # As with the lists, what a base class promises does not hold for its subclasses.
    if kind in ELEMENTWISE or (vars(kind) | vars(optimizer)).get(PROMISE) is True:
        return ""
    return (
        "it is not known to treat each parameter by itself. If it does, counts no steps outside "
        f"`state[parameter]` and never communicates, set `{PROMISE} = True` on its class"
    )


@contextlib.contextmanager
def narrowed(optimizer: optim.Optimizer, kept: Mapping[int, list[nn.Parameter]]) -> Iterator[None]:
    """In this block `optimizer` has only the groups numbered in `kept`, with those parameters."""
    groups = optimizer.param_groups
    everything = {number: groups[number]["params"] for number in kept}
    try:
        optimizer.param_groups = [groups[number] for number in sorted(kept)]
        for number, params in kept.items():
            groups[number]["params"] = params
        yield
    finally:
        optimizer.param_groups = groups
        for number, params in everything.items():
            groups[number]["params"] = params
