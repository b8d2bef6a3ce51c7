"""One line of the benchmarks' results."""

import dataclasses
import operator
import statistics

COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, "==": operator.eq}
LINE = "{:<58} {:>12} {:>12} {:>22}  {}"
HEADING = LINE.format("", "teletensor", "baseline", "ratio (range)", "target")


@dataclasses.dataclass
class Row:
    name: str
    unit: str
    teletensor: float
    baseline: float | None = None
    ratio: float | None = None
    ratio_range: tuple[float, float] | None = None
    target: str | None = None  # On the ratio if there is one, as in "<= 3".
    met: bool | None = None

    def __post_init__(self) -> None:
        if self.target:
            comparison, bound = self.target.split()
            judged = self.teletensor if self.ratio is None else self.ratio
            self.met = COMPARISONS[comparison](judged, float(bound))

    def __str__(self) -> str:
        def amount(value: float | None) -> str:
            return "" if value is None else f"{float(f'{value:.3g}'):g} {self.unit}".strip()

        spread = self.ratio_range
        ratio = f"{self.ratio:.3g} ({spread[0]:.3g}-{spread[1]:.3g})" if spread else ""
        verdict = f"{self.target}: {'met' if self.met else 'MISSED'}" if self.target else ""
        return LINE.format(
            self.name, amount(self.teletensor), amount(self.baseline), ratio, verdict
        )


def compared(
    name: str, unit: str, pairs: list[tuple[float, float]], target: str | None = None
) -> Row:
    """Each pair is ours and the baseline's, from one round."""
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    return Row(
        name, unit, ours, theirs, statistics.median(ratios), (min(ratios), max(ratios)), target
    )
