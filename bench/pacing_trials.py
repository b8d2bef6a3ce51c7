"""The trials of pacing.py. Nothing here imports teletensor, so the other sides share them."""

import atexit
import contextlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import workloads
from trials import Meter, Trial


class _Streamer:
    """It takes each token's number, as a streamer of text must."""

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.tokens += tokens.flatten().tolist()

    def end(self) -> None:
        pass


def stream(meter: Meter, tokens: int) -> Trial:
    """The text has all the tokens that it may have."""
    return _stream(meter, tokens, ends_early=False)


def stream_to_an_end(meter: Meter, tokens: int) -> Trial:
    """The model ends the text, which is when steps are thrown away."""
    return _stream(meter, tokens, ends_early=True)


def _stream(meter: Meter, tokens: int, *, ends_early: bool) -> Trial:
    model = workloads.small_llama().eval().to(meter.device)
    prompt = torch.arange(3, 19)[None].to(meter.device)
    options: dict[str, Any] = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    if ends_early:
        # The end token is barred until the last step, where its bias outweighs all else.
        end = model.config.eos_token_id
        options = {"min_new_tokens": tokens - 1, "max_new_tokens": 2 * tokens}
        options["sequence_bias"] = [[[end], 100.0]]

    def trial() -> object:
        streamer = _Streamer()
        mask = torch.ones_like(prompt)
        with meter.measure("all"):
            text = model.generate(
                prompt, attention_mask=mask, pad_token_id=0, streamer=streamer, **options
            ).cpu()
        assert text[0].tolist() == streamer.tokens
        assert len(streamer.tokens) == prompt.shape[1] + tokens
        return streamer.tokens

    return trial


def trainer(meter: Meter, steps: int) -> Trial:
    return _trainer(meter, steps, _distilgpt2(), itertools.repeat(False))


def trainer_saving(meter: Meter, steps: int) -> Trial:
    """The round that warms up saves nothing, since a checkpoint is a gigabyte."""
    return _trainer(meter, steps, _distilgpt2(), itertools.chain([False], itertools.repeat(True)))


def trainer_narrow(meter: Meter, steps: int) -> Trial:
    return _trainer(meter, steps, workloads.small_gpt(width=32, layers=6), itertools.repeat(False))


def _distilgpt2() -> Any:
    """Its shape with random weights: the same work, and no download."""
    return workloads.small_gpt(width=768, layers=6, words=50257, head_width=64, positions=1024)


def _trainer(meter: Meter, steps: int, model: Any, saves: Iterator[bool]) -> Trial:
    """It times `train`. `saves` says of each round whether it keeps the checkpoint at its end."""
    import transformers

    class Checkpoints(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *args: Any, **more: Any) -> None:
            self.saves = next(saves)

        def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            control.should_save &= self.saves

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, use_cpu=meter.device.type == "cpu"
    )
    rows = np.random.default_rng(0).integers(0, 512, (steps * arguments.train_batch_size, 8))
    data = [{"input_ids": row, "labels": row} for row in torch.from_numpy(rows)]
    runner = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Checkpoints()])
    assert model.device.type == meter.device.type

    def trial() -> object:
        with _silenced(), meter.measure("all"):
            return [runner.train().training_loss]

    return trial


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The progress bar is drawn, but not into the results."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
