"""Decides how many steps a loop may be ahead of the answers that it has read.

Too few leave the server idle for part of each round trip. Each one too many is a step that is
thrown away at the end. So the lead is the steps that fit in a round trip, and a little more.
"""

import collections
import math
import statistics
import time

import torch

from teletensor import _C

_MOST_STEPS = 32
# A link may change, so its round trip is measured again after this long.
_TRUST_SECONDS = 30


class Lead:
    """One model's. It lasts from call to call, so that only the first has to find it."""

    def __init__(self) -> None:
        self.steps = 1
        self._gaps: collections.deque[float] = collections.deque(maxlen=8)
        self._round_trip_seconds = 0.0
        self._measured_at = -math.inf
        self._probe: tuple[float, _C.Read] | None = None

    def is_stale(self) -> bool:
        return time.monotonic() - self._measured_at > _TRUST_SECONDS

    def measure_link(self, small: torch.Tensor) -> None:
        """For a moment when the server is idle, since a read also waits for the work before it."""
        self._measured_at = time.monotonic()
        self._probe = (_C.steady_seconds(), _C.Read(small, "later"))

    def note_gap(self, seconds: float) -> None:
        """Takes the time between two steps' answers."""
        self._gaps.append(seconds)
        if (probe := self._probe) and (ended_at := probe[1].ended_at) is not None:
            self._round_trip_seconds, self._probe = ended_at - probe[0], None
        self.steps = steps_for(self._round_trip_seconds, list(self._gaps), self.steps)


def steps_for(round_trip_seconds: float, gaps: list[float], steps_now: int) -> int:
    """It grows a step at a time, since answers that come in a burst make steps look short."""
    step_seconds = max(statistics.median(gaps), 1e-6)
    wanted = math.ceil(1.25 * round_trip_seconds / step_seconds + 0.25)
    return min(wanted, steps_now + 1, _MOST_STEPS)
