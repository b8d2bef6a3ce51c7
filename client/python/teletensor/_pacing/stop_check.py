"""The check for the end of the text, made a few steps late.

The next token is computed from the last one on the server, so the loop needs an answer only to know
when to stop. It goes on meanwhile, and the steps after the end are taken back. The streamer is
called on the loop's thread, between steps, with each token that has arrived.
"""

import collections
import dataclasses
from typing import Any

import torch

from teletensor import _C
from teletensor._pacing.lead import Lead
from teletensor._pacing.surplus import Mark, Traces
from teletensor.errors import Error


@dataclasses.dataclass(frozen=True)
class _Step:
    read: _C.Read
    """Of two rows: the tokens, and whether each sequence is unfinished."""
    mark: Mark


class LateStopCheck:
    """For one call of `generate`, where it stands in for both the stop check and the streamer.

    From `careful_length` on, it waits for each step as the stock check does.
    """

    def __init__(self, streamer: Any, lead: Lead, traces: Traces, careful_length: float) -> None:
        self._streamer, self._lead, self._traces = streamer, lead, traces
        self._careful_length = careful_length
        self._unread: collections.deque[_Step] = collections.deque()
        self._last_arrival: float | None = None
        self.tokens: list[torch.Tensor] = []
        """On the CPU, for each step of the text so far."""
        self.has_ended = False
        self.surplus_steps = 0
        self.is_inside_step = True
        """Whether an exception now would be a step's, and not that of a read or the streamer."""

    def __call__(self, unfinished: torch.Tensor, tokens: torch.Tensor, length: int) -> bool:
        """The loop calls this after each step, and stops if it returns True."""
        answer = torch.stack((tokens, unfinished))
        self._unread.append(_Step(_C.Read(answer, "later"), self._traces.mark()))
        self.is_inside_step = False
        may_lead = length < self._careful_length and self._traces.can_hold_mark()
        measures = may_lead and self._lead.is_stale()
        self._catch_up(self._lead.steps if may_lead and not measures else 0)
        if measures and not self.has_ended:
            self._lead.measure_link(answer)
        self.is_inside_step = not self.has_ended
        return self.has_ended

    def finish(self) -> int:
        """The loop cuts that many steps off its results."""
        return self.surplus_steps

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def had_ended_before_failure(self) -> bool:
        """For when a step has raised. It reads and streams the steps before that one."""
        self._catch_up(0)
        return self.has_ended

    def abandon(self) -> None:
        """Goes back to the oldest step that is not streamed, where the stock loop would be."""
        if self._unread:
            self._return_to(self._unread.popleft())

    def _catch_up(self, lead_steps: int) -> None:
        while self._unread:
            step = self._unread[0]
            if len(self._unread) <= lead_steps and step.read.ended_at is None:
                return
            step.read.wait("token")
            tokens, unfinished = step.read.values()
            self._note_arrival(step.read.ended_at)
            self.tokens.append(tokens)
            if self._streamer is not None:
                self._streamer.put(tokens.clone())
            self._unread.popleft()
            if not unfinished.any():
                self.has_ended = True
                self._return_to(step)

    def _note_arrival(self, arrival: float | None) -> None:
        if arrival is not None and self._last_arrival is not None:
            self._lead.note_gap(arrival - self._last_arrival)
        self._last_arrival = arrival

    def _return_to(self, step: _Step) -> None:
        self.surplus_steps = len(self._unread)
        self._unread.clear()
        self._traces.return_to(step.mark)


def dismiss_failures(residents: list[torch.Tensor]) -> None:
    """Waits for the surplus steps, so that their failure is not raised by the caller's next wait.

    It takes a tensor from each device that they ran on. A lost session is still raised.
    """
    reads = [_C.Read(tensor.detach().as_strided((1,), (1,)), "later") for tensor in residents]
    for read in reversed(reads):
        try:
            read.wait("token")
        except Error:
            raise
        except (RuntimeError, IndexError, ValueError, TypeError):
            pass
