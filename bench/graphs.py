"""Steps that are replayed as graphs, beside native eager PyTorch and rgpu's compiled path."""

import math
from collections.abc import Iterator

from against_peers import _beside_native_and_rgpu, _most, _times
from graph_trials import BATCH_SHAPE
from rows import Row
from sides import HOME, LOOPBACK, Arena, Bench


def graphs(bench: Bench) -> Iterator[Row]:
    steps, tokens = 100, 128
    for link in (LOOPBACK, HOME):
        name = f"12-layer GPT, a step as a graph, {link.name}"
        rounds = _beside_native_and_rgpu(bench, "graph_trials.train", link, steps)
        yield from _times(name, "ms", rounds, steps, native="<= 0.5")
        sent = _most(rounds, "bytes_sent") / steps - 8 * math.prod(BATCH_SHAPE)
        yield Row(f"{name}: bytes beside the batch", "B", sent, target="< 200")
    for link in (LOOPBACK, HOME):
        with Arena("graph_trials.decode", link, tokens) as arena:
            arena.add_teletensor()
            arena.add_native()
            rounds = arena.run(bench.rounds)
        name = f"32-layer Llama, a token as a graph, {link.name}"
        yield from _times(name, "ms", rounds, tokens, native="< 1")
