"""Generation and training loops on a distant link."""

from collections.abc import Iterator

from against_peers import highest, time_rows
from rows import Row
from sides import HOME, LOOPBACK, Arena, Bench, Round


def waits(bench: Bench) -> Iterator[Row]:
    yield from streaming(bench)
    yield from training(bench)
    yield from saving()


def streaming(bench: Bench) -> Iterator[Row]:
    """A call costs a round trip or two whatever its length, which a short text shows."""
    for label, trial, tokens, (time_target, waits_target) in (
        ("128 tokens", "stream", 128, ("<= 1.2", "< 0.1")),
        ("ending at 128", "stream_to_an_end", 128, ("<= 1.2", "< 0.1")),
        ("ending at 16", "stream_to_an_end", 16, (None, None)),
    ):
        name = f"32-layer Llama streams, 40 ms, {label}"
        with Arena(f"pacing_trials.{trial}", HOME, tokens) as arena:
            arena.add_teletensor()
            arena.add_native()
            if tokens == 16:  # It waits for every token, so a longer text would only take longer.
                arena.add_rgpu()
            rounds = arena.run(bench.rounds)
        yield from time_rows(name, "ms", rounds, tokens, native=time_target)
        waits = highest(rounds, "round_trips") / tokens
        yield Row(f"{name}: waits", "", waits, target=waits_target)


def training(bench: Bench) -> Iterator[Row]:
    for name, trial, steps, target in (
        ("Trainer, distilgpt2", "trainer", 4, "<= 1.1"),
        ("Trainer, launch-bound", "trainer_narrow", 100, None),
    ):
        rounds = _far_and_near(trial, steps, bench.rounds)
        yield from time_rows(f"{name}, a step, 40 ms", "ms", rounds, steps, loopback=target)
        yield Row(f"{name}: waits in {steps} steps", "", highest(rounds, "round_trips"))


def saving() -> Iterator[Row]:
    """The link's width sets this time, so one round is enough."""
    name, rounds = (
        "Trainer, distilgpt2, a step and a checkpoint",
        _far_and_near("trainer_saving", 1, 1),
    )
    yield from time_rows(f"{name}, 40 ms", "ms", rounds, 1)
    yield Row(f"{name}: waits", "", highest(rounds, "round_trips"))
    yield Row(f"{name}: bytes", "MB", highest(rounds, "bytes_received") / 1e6)


def _far_and_near(trial: str, steps: int, rounds: int) -> list[Round]:
    """rgpu is left out, since `Trainer` has no way to pick its device."""
    workload = f"pacing_trials.{trial}"
    with Arena(workload, HOME, steps) as arena, Arena(workload, LOOPBACK, steps) as near:
        arena.add_teletensor()
        arena.add_native()
        near.add_teletensor()
        arena.trials["loopback"] = near.trials["teletensor"]
        return arena.run(rounds)
