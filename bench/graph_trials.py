"""The trials of graphs.py. As in trials.py, nothing here imports teletensor."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import workloads

if TYPE_CHECKING:
    from trials import Meter, Trial

BATCH_SHAPE = (2, 8)


def _quickest(meter: "Meter", step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """It runs one step, and then captures the next where there is a server."""
    step()
    if not meter.teletensor:
        return step
    with meter.teletensor.remote.graph() as graph:
        result = step()

    # The step keeps its optimizer's state alive, which the graph uses.
    def replay(_step: object = step) -> torch.Tensor:
        graph.replay()
        return result

    return replay


def train(meter: "Meter", steps: int) -> "Trial":
    """Each step has a new batch. The native side is eager."""
    model: Any = workloads.small_gpt(width=32, layers=12).to(meter.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, capturable=bool(meter.teletensor))
    batches = np.random.default_rng(0)
    batch = torch.zeros(BATCH_SHAPE, dtype=torch.long, device=meter.device)
    step = _quickest(meter, lambda: workloads.train_step(model, optimizer, batch).detach())

    def trial() -> object:
        with meter.measure("all"):
            for _ in range(steps):
                batch.copy_(torch.from_numpy(batches.integers(0, 512, BATCH_SHAPE)))
                loss = step()
            return [loss.item()]

    return trial


class Decoder:
    def __init__(self, model: Any, tokens: int) -> None:
        import transformers

        self._model = model
        self._cache: Any = transformers.StaticCache(model.config, tokens)
        self._position = torch.zeros(1, dtype=torch.long, device=model.device)
        self._token = torch.ones(1, 1, dtype=torch.long, device=model.device)
        self.text = torch.zeros(tokens, dtype=torch.long, device=model.device)

    def reset(self) -> None:
        self._cache.reset()
        self._position.zero_()
        self._token.fill_(1)

    @torch.no_grad()
    def step(self) -> torch.Tensor:
        seen = torch.arange(len(self.text), device=self.text.device) <= self._position
        logits = self._model(
            self._token,
            attention_mask=seen.view(1, 1, 1, -1),
            position_ids=self._position[None],
            past_key_values=self._cache,
        ).logits
        self._token.copy_(logits.argmax(-1))
        self.text.index_copy_(0, self._position, self._token[0])
        self._position += 1
        return self._token


def decode(meter: "Meter", tokens: int) -> "Trial":
    """Greedy, with a cache of fixed size. The step feeds itself its own token."""
    model = workloads.small_llama().to(meter.device).eval()
    decoder = Decoder(model, tokens)
    step = _quickest(meter, decoder.step)

    def trial() -> object:
        decoder.reset()
        with meter.measure("all"):
            for _ in range(tokens):
                step()
            return decoder.text.tolist()

    return trial
