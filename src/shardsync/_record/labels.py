"""The words and numbers of the picture. Names from a record pass through `shown` on their way in."""

from matplotlib import font_manager

from .findings import Finding

# Names are set in a font of fixed width that comes with matplotlib, so their room is known.
NAME_FONT = "DejaVu Sans Mono"


def shown(name: str, room: int) -> str:
    """`name` in at most `room` characters, with its middle left out if need be.

    A control character, or one that the font lacks, is spelled as Python would escape it.
    """
    font = font_manager.get_font(font_manager.findfont(NAME_FONT))
    if len(name) > 2 * room:
        name = name[:room] + name[-room:]
    text = "".join(
        each if each.isprintable() and font.get_char_index(ord(each)) else ascii(each)[1:-1]
        for each in name
    )
    if len(text) <= room:
        return text
    # The end of a host's or a parameter's name usually tells more than its start.
    start = room // 3
    return f"{text[:start]}…{text[start + 1 - room :]}"


def number(value: float) -> str:
    """`value` to three significant digits, and in full from a hundred to below ten million."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    """As in "1 rank" and "4,096 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def when(finding: Finding) -> str:
    """The steps of a finding. Unless it lasted throughout a span, this names its worst step."""
    if finding.steps == 1:
        return f"{finding.worst_step:,}"
    if finding.unbroken:
        return f"{finding.first_step:,} to {finding.last_step:,}"
    return f"{finding.worst_step:,} and {finding.steps - 1:,} more"
