"""Setting the name of a host, a parameter or a file as plain text, in fonts that can show it."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from matplotlib import font_manager

# This font comes with matplotlib, and has a fixed width, so the room that a name takes is known.
NAME_FONT = "DejaVu Sans Mono"
# Unicode never assigns this code. A font that claims it has only placeholders to offer.
NONCHARACTER = "\ufdd0"


class Shown(NamedTuple):
    """A name, ready to be drawn."""

    text: str
    families: list[str]  # matplotlib takes each character from the first of these that has it.


class _Letter(NamedTuple):
    """How one character of a name is drawn."""

    text: str
    family: str
    width: int  # In characters of `NAME_FONT`.


def shown(name: str, room: int) -> Shown:
    """`name` in the width of `room` characters, with its middle left out if need be.

    A control character, or one that no installed font has, is spelled as Python would escape it.
    """
    if len(name) > 2 * room:
        name = name[:room] + name[-room:]
    families = _families(name)
    letters = [_letter(character, families.get(character)) for character in name]
    if sum(letter.width for letter in letters) > room:
        # The end of a host's or a parameter's name usually tells more than its start.
        start = _fitting(letters, room // 3)
        end = _fitting(letters[::-1], room - 1 - sum(letter.width for letter in start))
        letters = [*start, _Letter("…", NAME_FONT, 1), *end[::-1]]
    others = sorted({letter.family for letter in letters} - {NAME_FONT})
    return Shown("".join(letter.text for letter in letters), [NAME_FONT, *others])


def _families(name: str) -> dict[str, str]:
    """For each printable character of `name`, a font that has it, if one is installed."""
    regular = {
        font.name
        for font in font_manager.fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400)
    }
    found: dict[str, str] = {}
    missing = set(filter(str.isprintable, name))
    for family in (NAME_FONT, *sorted(regular)):
        if not missing:
            break
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        font = font_manager.get_font(path)
        if not font.get_char_index(ord(NONCHARACTER)):
            found |= {each: family for each in missing if font.get_char_index(ord(each))}
            missing.difference_update(found)
    return found


def _letter(character: str, family: str | None) -> _Letter:
    if family is None:
        escape = ascii(character)[1:-1]
        return _Letter(escape, NAME_FONT, len(escape))
    # A letter of another font may be as wide as it is high, as those of Chinese are.
    return _Letter(character, family, 1 if family == NAME_FONT else 2)


def _fitting(letters: list[_Letter], room: int) -> list[_Letter]:
    """As many of the first `letters` as fit into `room`."""
    return letters[: bisect_right(list(accumulate(letter.width for letter in letters)), room)]
