"""What `compare` returns: its rows, and the advice that follows from them."""

from collections.abc import Callable
from dataclasses import dataclass

from .._plan.policy import ReducePolicy, as_code
from .explanation import table

# A smaller gain is not worth a change.
WORTHWHILE = 1.02
# An exact wire differs from stock by rounding alone, which stays below this even in bf16.
ROUNDING = 0.05


@dataclass(frozen=True)
class Trial:
    """The step under one policy, or under stock if `policy` is None. The same on every rank."""

    policy: ReducePolicy | None
    seconds: float  # the median over the turns of the slowest rank's time
    speed: float  # as a multiple of stock's
    interval: tuple[float, float]  # where `speed` lies, with about 95% confidence
    peak_bytes: int | None  # the most on any rank; None on a CPU that does not run Linux
    error: float  # the worst parameter's relative distance from stock's gradient

    @property
    def narrow(self) -> bool:
        """Whether it gives up precision for bytes."""
        return self.policy is not None and self.policy.wire != "exact"


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table, followed by advice."""

    rows: tuple[Trial, ...]  # stock's comes first

    @property
    def best(self) -> ReducePolicy | None:
        """The quickest exact policy that is clearly quicker than stock, or None if none is."""
        return self._quickest_exact().policy

    def _differs(self, row: Trial) -> bool:
        """Whether an exact policy's error is more than rounding and stock's own noise explain."""
        return not row.narrow and not row.error <= ROUNDING + 2 * self.rows[0].error

    def _quickest_exact(self) -> Trial:
        """The quickest exact row that clearly beats stock's, or else stock's."""
        rows = [row for row in self.rows if not row.narrow and not self._differs(row)]
        clear = [row for row in rows if _clearly_beats(row, self.rows[0])]
        return max(clear, key=lambda row: row.speed, default=self.rows[0])

    def _narrow_offers(self, exact: Trial) -> list[Trial]:
        """The narrow rows by rising error, if each clearly beats the offer before it."""
        offers = [exact]
        for row in sorted(self.rows, key=lambda row: (row.error, -row.speed)):
            if row.narrow and _clearly_beats(row, offers[-1]):
                offers.append(row)
        return offers[1:]

    def __repr__(self) -> str:
        return "\n".join([*tabulate(self, distances=True), *advise(self, _attach_line)])


def tabulate(result: Comparison, distances: bool) -> list[str]:
    """The lines of the table. Its last column is left out unless `distances` were measured."""
    header = ("reduction", "step", "speed", "95% interval", "peak memory", "distance from stock")
    width = len(header) if distances else -1
    cells = [_cells(row, first=row is result.rows[0])[:width] for row in result.rows]
    lines = table(header[:width], cells)
    if any(row.error > result.rows[0].error for row in result.rows if not row.narrow):
        lines += ["Stock's gradient is rounded too, and may be the less accurate of the two."]
    return lines


def advise(result: Comparison, spell: Callable[[ReducePolicy], str]) -> list[str]:
    """The lines that say what to use. `spell` gives what the user must type for a policy.

    The first row is stock's, or the present policy's in a job where stock can take no turn.
    """
    stock, exact, lines = result.rows[0], result._quickest_exact(), []
    differing = any(map(result._differs, result.rows[1:]))
    if exact is stock and not differing:
        name = "Stock" if stock.policy is None else "The present policy"
        lines += [f"{name} is as good here: no exact policy is clearly quicker."]
    elif exact is not stock and exact.policy is not None:
        whose = "stock's" if stock.policy is None else "the present"
        lines += [
            f"For {exact.speed:.2f} times {whose} speed{_memory_cost(exact, stock)}, use:",
            f"    {spell(exact.policy)}",
        ]
    for narrow in result._narrow_offers(exact):
        assert narrow.policy is not None
        lines += [
            f"Lossy, so a separate choice: a narrow wire gives {narrow.speed:.2f} times stock's "
            f"speed{_memory_cost(narrow, stock)}, and its gradient is {narrow.error:.1e} from "
            "stock's. Check the loss curve if you use:",
            f"    {spell(narrow.policy)}",
        ]
    if differing:
        lines += [
            "Some gradients differ from stock's by more than rounding, so those policies are "
            "not advised. Look for a step that reads new data each time, or gradients that "
            "are not finite. Stock itself is the one that is wrong if you use mark_partial, or "
            "if FSDP2's ranks use different parameters."
        ]
    return lines


def label(policy: ReducePolicy | None) -> str:
    """What the table and the lines of progress call `policy`. None stands for stock."""
    return "stock" if policy is None else as_code(policy)


def _clearly_beats(row: Trial, rival: Trial) -> bool:
    return row.interval[0] > rival.speed and row.speed >= WORTHWHILE * rival.speed


def _memory_cost(row: Trial, stock: Trial) -> str:
    """A clause for the advice if `row` needs at least 1 MB more than stock, or an empty string."""
    if not row.peak_bytes or not stock.peak_bytes:
        return ""
    more = row.peak_bytes - stock.peak_bytes
    if more < 1e6:
        return ""
    return f", with {more / 1e6:,.0f} MB more peak memory (+{more / stock.peak_bytes:.1%})"


def _cells(row: Trial, first: bool) -> tuple[str, ...]:
    return (
        label(row.policy) + " (lossy)" * row.narrow,
        f"{1e3 * row.seconds:,.1f} ms",
        f"{row.speed:.2f}x",
        "" if first else "{:.2f} to {:.2f}".format(*row.interval),
        "" if row.peak_bytes is None else f"{row.peak_bytes / 1e6:,.0f} MB",
        f"{row.error:.1e}",
    )


def _attach_line(policy: ReducePolicy) -> str:
    return f"shardsync.attach(model, reduce=shardsync.{as_code(policy)})"
