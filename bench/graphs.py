"""Steps that are replayed as graphs, beside native eager PyTorch.

rgpu 0.1.1 has no graphs, and its compiled path raises an error in this step's backward pass.
"""

from collections.abc import Iterator

from against_peers import highest, time_rows
from rows import Row
from sides import HOME, LOOPBACK, Arena, Bench, Link, Round


def _beside_native(bench: Bench, trial: str, link: Link, size: int) -> list[Round]:
    with Arena(f"graph_trials.{trial}", link, size) as arena:
        arena.add_teletensor()
        arena.add_native()
        return arena.run(bench.rounds)


def graphs(bench: Bench) -> Iterator[Row]:
    steps, tokens = 100, 128
    for link in (LOOPBACK, HOME):
        name = f"12-layer GPT, a step as a graph, {link.name}"
        rounds = _beside_native(bench, "train", link, steps)
        yield from time_rows(name, "ms", rounds, steps, native="<= 0.5")
        sent = highest(rounds, "bytes_sent") / steps
        yield Row(f"{name}: bytes, with its batch", "B", sent, target="< 200")
    for link in (LOOPBACK, HOME):
        rounds = _beside_native(bench, "decode", link, tokens)
        name = f"32-layer Llama, a token as a graph, {link.name}"
        yield from time_rows(name, "ms", rounds, tokens, native="< 1")
