"""Draws the output of `./dev bench --json` as SVG: `chart.py ROWS.json… > docs/benchmarks.svg`."""

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

# The first of these that a workload has been compared with stands at 1.
REFERENCES = ("native", "Gloo", "raw TLS", "the link")
# Each has a shape as well as a colour.
MARKS = {
    "teletensor": '<circle r="5" fill="#0072b2"/>',
    "rgpu": '<path d="M0-6 6 5H-6Z" fill="#d55e00"/>',
    "torch.distributed.rpc": '<path d="M-4-4H4V4H-4Z" fill="#009e73"/>',
}
TICKS = (0.1, 0.3, 1, 3, 10, 30, 100, 300)
LEFT, WIDTH, TOP, STEP = 330, 840, 70, 20


def relative_times(rows: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, float]]]:
    """For each workload, its label and each side's time as a multiple of the reference's."""
    ratios: dict[str, dict[str, float]] = {}
    for row in rows:
        workload, _, peer = row["name"].rpartition(", to ")
        if workload and row["ratio"]:
            is_rate = row["unit"].endswith("/s")
            ratios.setdefault(workload, {})[peer] = 1 / row["ratio"] if is_rate else row["ratio"]
    for workload, ours_to in ratios.items():
        if reference := next((name for name in REFERENCES if name in ours_to), None):
            ours = ours_to[reference]
            peers = {peer: ours / ours_to[peer] for peer in MARKS if peer in ours_to}
            yield f"{workload} ({reference})", peers | {"teletensor": ours}


def x_of(ratio: float) -> float:
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + (WIDTH - LEFT - 25) * min(max(share, 0), 1), 1)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def mark(side: str, x: float, y: float) -> str:
    return f'<g transform="translate({x} {y})">{MARKS[side]}</g>'


def draw(lines: list[tuple[str, dict[str, float]]]) -> Iterator[str]:
    bottom = TOP + STEP * len(lines)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}" '
        'font-family="sans-serif" font-size="12">'
    )
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(10, 20, "Time as a multiple of the reference in brackets. Further left is faster.")
    for place, side in enumerate(MARKS):
        yield mark(side, 500 + 100 * place, 16) + text(510 + 100 * place, 20, side)
    for tick in TICKS:
        colour = "#444" if tick == 1 else "#ddd"
        yield f'<path d="M{x_of(tick)} {TOP - 12}V{bottom}" stroke="{colour}"/>'
        yield text(x_of(tick), TOP - 18, f"{tick}\N{MULTIPLICATION SIGN}", "middle")
    for number, (label, sides) in enumerate(lines):
        y = TOP + STEP * number
        yield f'<path d="M{LEFT} {y}H{WIDTH - 25}" stroke="#eee"/>'
        yield text(LEFT - 14, y + 4, label, "end")
        yield from (mark(side, x_of(ratio), y) for side, ratio in sides.items())
    yield "</svg>"


if __name__ == "__main__":
    found = [row for name in sys.argv[1:] for row in json.loads(Path(name).read_text())]
    print("\n".join(draw(list(relative_times(found)))))
