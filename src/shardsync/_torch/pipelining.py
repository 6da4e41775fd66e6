"""The backward passes of `torch.distributed.pipelining`, which no hook of autograd's sees whole.

Schedules such as zero-bubble split backward into an "input" and a "weight" pass. Both run through
`torch.autograd.grad`, and the second adds to `.grad` by hand.
"""

import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Listener = Callable[[str], AbstractContextManager[object]]  # of "full", "input" or "weight"


def listen_to_calling_stage(key: object, listener: Listener) -> None:
    """If a pipeline stage is running this forward, run each of its backward passes in `listener`.

    It replaces an earlier listener with the same `key`.
    """
    if "torch.distributed.pipelining.stage" not in sys.modules:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "forward_maybe_with_nosync":
            _listeners(frame.f_locals["self"])[key] = listener
            return


def _listeners(stage: Any) -> dict[object, Listener]:
    if "_shardsync" not in vars(stage):
        listeners: dict[object, Listener] = {}
        run = stage.backward_maybe_with_nosync

        def backward(backward_type: str, *args: object, **kwargs: object) -> object:
            with ExitStack() as stack:
                for listener in listeners.values():
                    stack.enter_context(listener(backward_type))
                return run(backward_type, *args, **kwargs)

        vars(stage).update(_shardsync=listeners, backward_maybe_with_nosync=backward)
    return stage._shardsync
