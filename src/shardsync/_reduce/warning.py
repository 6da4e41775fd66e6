"""`GradientWarning`, and the one function that gives it."""

import os
import warnings

# `shardsync run --strict` sets this variable to 1, and every process that it starts inherits it.
STRICT = "SHARDSYNC_RUN_STRICT"


class GradientWarning(UserWarning):
    """An optimiser is about to apply a gradient that is not the mean over the ranks.

    It is only a warning because some methods, such as local SGD, do this on purpose. To make it an
    error, which is raised before any weight moves, use `shardsync run --strict` or
    `warnings.simplefilter("error", shardsync.GradientWarning)`.
    """

    __module__ = "shardsync"  # so that tracebacks and pickles use the public name


def warn(message: str) -> None:
    """Give a `GradientWarning`.

    Args:
        message: Names the parameters, the likely cause and the cure.

    Raises:
        GradientWarning: If a warning filter asks for that, or under `shardsync run --strict`. The
            flag holds whatever filters the script sets, since many scripts ignore all warnings.
    """
    if os.environ.get(STRICT) == "1":
        raise GradientWarning(message)
    warnings.warn(message, GradientWarning, stacklevel=2)


if os.environ.get(STRICT) == "1":  # for a script that gives the warning itself
    warnings.simplefilter("error", GradientWarning)
