"""The words and numbers of the picture."""

from .findings import Finding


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
