"""Which releases of torch shardsync has been tested on. It relies on private names of each."""

import os
import warnings

import torch

from .private_names import NEEDED

OLDEST, NEWEST = (2, 11), (2, 16)
OVERRIDE = "SHARDSYNC_ALLOW_UNTESTED_TORCH"


def installed() -> tuple[int, ...]:
    """torch's major and minor version."""
    return tuple(int(part) for part in str(torch.__version__).split(".")[:2])


def check_version() -> None:
    """Refuse a torch that is untested, or that lacks a private name that shardsync needs.

    If the user has asked to try an untested one, that is only a warning.
    """
    if not OLDEST <= installed() <= NEWEST:
        _refuse_or_warn()
    for owner, names in NEEDED:
        require(owner, names)


def _refuse_or_warn() -> None:
    if os.environ.get(OVERRIDE) != "1":
        raise _refusal("", f"To try this one anyway, set {OVERRIDE}=1 and run `shardsync demo`.")
    warnings.warn(
        f"shardsync is untested on torch {torch.__version__}, and runs because {OVERRIDE} is set. "
        "Check its gradients with `shardsync demo` before you rely on them.",
        stacklevel=1,
    )


def require(owner: object, names: str) -> None:
    """Raise unless torch's object `owner` has all the attributes in `names`."""
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        detail = f", whose {label} lacks {', '.join(missing)}"
        raise _refusal(detail, "Or leave this model to stock.")


def _refusal(detail: str, alternative: str) -> RuntimeError:
    (a, b), (c, d) = OLDEST, NEWEST
    return RuntimeError(
        f"shardsync supports torch {a}.{b} to {c}.{d}, and torch {torch.__version__} is installed"
        f"{detail}. Install a supported one (pip install 'torch>={a}.{b},<{c}.{d + 1}'). "
        f"{alternative}"
    )
