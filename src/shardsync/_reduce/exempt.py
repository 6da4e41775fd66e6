"""The parameters of a watched model that shardsync does not reduce, and need not warn of."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._torch import fsdp_ignored
from .._torch.fsdp_group import groups_of
from .._torch.modules import ignored_by_ddp


def exempt_parameters(model: nn.Module) -> set[int]:
    """The `id`s of the parameters that stock FSDP2 or DDP reduces, or that are to be ignored."""
    sharded = {place for g in groups_of(*model.modules()) for p in g.params() for place in p.places}
    found: set[int] = set()
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            found.update(map(id, module.parameters()))
        if ignored := ignored_by_ddp(module):
            # DDP's reducer looks up a root's own parameter with a dot before its name.
            named = module.named_parameters(remove_duplicate=False)
            found.update(id(p) for name, p in named if name in ignored or f".{name}" in ignored)
        for name, parameter in module.named_parameters(recurse=False):
            if (module, name) in sharded or fsdp_ignored.is_ignored(module, name):
                found.add(id(parameter))
    return found
