"""Which calls of a replicated model are running now, on any thread."""

import threading
from types import FrameType

from .._torch.autograd import waits_for_backward


class OpenCalls:
    """Tells whether a backward has been started from inside a call of the model.

    A count would go wrong, because torch runs no hook when `KeyboardInterrupt` ends a forward. So
    each call is known by its Python frame, which itself can say whether it is still running.
    """

    def __init__(self) -> None:
        self._frames: dict[int, list[FrameType]] = {}  # by thread, outermost first

    def enter(self, frame: FrameType) -> None:
        """A call has begun in `frame`, on this thread."""
        thread = threading.get_ident()
        self._frames[thread] = [*filter(_is_running, self._frames.get(thread, ())), frame]

    def leave(self) -> None:
        """This thread's innermost call has ended."""
        thread = threading.get_ident()
        if outer := self._frames.pop(thread, [])[:-1]:
            self._frames[thread] = outer

    def around_backward(self) -> bool:
        """Whether the thread that started the running backward is inside a call."""
        return any(
            (thread == threading.get_ident() or waits_for_backward(thread))
            and any(map(_is_running, frames))
            for thread, frames in list(self._frames.items())
        )


def _is_running(frame: FrameType) -> bool:
    """Whether `frame` is still running, which Python shows by refusing to clear it.

    Clearing a frame that has ended also frees the tensors that it holds.
    """
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False
