"""Finding the owner of a parameter or a hook, to which torch keeps no reference."""

import gc
from collections.abc import Iterator
from typing import TypeVar

_T = TypeVar("_T")


def instances(kind: type[_T]) -> Iterator[_T]:
    """Every live instance of `kind`. Slow.

    Those that `gc.freeze` has hidden come last, so stop at the first that will do. They can be
    listed only by thawing them, and freezing them again takes in all younger objects too.
    """
    visible = gc.get_objects()
    frozen = not any(each is kind for each in visible)  # no instance is older than its class
    found = {id(each): each for each in visible if issubclass(type(each), kind)}
    del visible
    yield from found.values()
    if frozen:
        gc.collect()  # or garbage would be frozen for good
        gc.unfreeze()
        thawed = [each for each in gc.get_objects() if issubclass(type(each), kind)]
        gc.freeze()
        yield from (each for each in thawed if id(each) not in found)
