"""Finding the owner of a parameter or a hook, to which torch keeps no reference."""

import gc
from collections.abc import Iterator
from typing import TypeVar

_T = TypeVar("_T")


def instances(kind: type[_T]) -> Iterator[_T]:
    """Yield every live instance of `kind`. It searches the heap, which is slow.

    Objects that `gc.freeze` has hidden come last, and listing them has a side effect: they must be
    unfrozen, and freezing them again also freezes all younger objects. So stop iterating as soon as
    you have found what you need.
    """
    visible = gc.get_objects()
    # An instance can be frozen only if its class is, since the class is older.
    frozen = not any(each is kind for each in visible)
    found = {id(each): each for each in visible if issubclass(type(each), kind)}
    del visible
    yield from found.values()
    if frozen:
        gc.collect()  # or garbage would be frozen for good
        gc.unfreeze()
        thawed = [each for each in gc.get_objects() if issubclass(type(each), kind)]
        gc.freeze()
        yield from (each for each in thawed if id(each) not in found)
