"""Steps that are replayed as graphs, beside native eager PyTorch and rgpu's compiled path."""

from collections.abc import Iterator

from against_peers import beside_native_and_rgpu, highest, time_rows
from rows import Row
from sides import HOME, LOOPBACK, Arena, Bench


def graphs(bench: Bench) -> Iterator[Row]:
    steps, tokens = 100, 128
    for link in (LOOPBACK, HOME):
        name = f"12-layer GPT, a step as a graph, {link.name}"
        rounds = beside_native_and_rgpu(bench, "graph_trials.train", link, steps)
        yield from time_rows(name, "ms", rounds, steps, native="<= 0.5")
        sent = highest(rounds, "bytes_sent") / steps
        yield Row(f"{name}: bytes, with its batch", "B", sent, target="< 200")
    for link in (LOOPBACK, HOME):
        with Arena("graph_trials.decode", link, tokens) as arena:
            arena.add_teletensor()
            arena.add_native()
            rounds = arena.run(bench.rounds)
        name = f"32-layer Llama, a token as a graph, {link.name}"
        yield from time_rows(name, "ms", rounds, tokens, native="< 1")
