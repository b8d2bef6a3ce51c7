"""Runs `Trainer` with and without pacing, and prints what it logs and how often its steps wait."""

import json
import math
import os
import tempfile

import torch
import transformers

import teletensor

STEPS = 8
# The mask has padding, as real batches do.
DATA = [
    {"input_ids": row, "labels": row, "attention_mask": torch.tensor([1] * 5 + [0])}
    for row in torch.randint(50, (16, 6), generator=torch.Generator().manual_seed(0))
]


class Spoiling(transformers.Trainer):
    """Some of its losses are not finite, though their gradients are."""

    calls = 0
    bad_index_at = None

    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        assert type(loss) is torch.Tensor
        self.calls += 1
        if self.calls == self.bad_index_at:
            loss[None][torch.tensor([5], device=loss.device)]
        return loss + {3: math.nan, 7: math.inf}.get(self.calls, 0)


class Counting(transformers.TrainerCallback):
    def __init__(self):
        self.waits = []

    def on_step_begin(self, args, state, control, **more):
        self.waits.append(teletensor.stats().round_trips)


def new_trainer(pacing, **arguments):
    os.environ["TELETENSOR_PACING"] = pacing
    teletensor.connect()
    transformers.set_seed(0)
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 50}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    arguments = {"max_steps": STEPS, "save_strategy": "no", "logging_steps": 4} | arguments
    arguments = transformers.TrainingArguments(folder, **arguments)
    return Spoiling(model, arguments, train_dataset=DATA)


def train(pacing, **arguments):
    trainer, counting = new_trainer(pacing, **arguments), Counting()
    trainer.add_callback(counting)
    loss = trainer.train().training_loss
    assert "training_step" not in vars(trainer)
    logs = [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]
    weights = [each.sum().item() for each in trainer.model.parameters()]
    waits = torch.tensor(counting.waits).diff().tolist()
    return {"results": [loss, logs, weights], "waits": waits}


def step_of_failure():
    trainer = new_trainer("1", max_steps=5000, logging_steps=5000)
    trainer.bad_index_at = 2
    try:
        trainer.train()
    except IndexError:
        return trainer.state.global_step


with tempfile.TemporaryDirectory() as folder:
    found = {
        name: {pacing: train(pacing, **arguments) for pacing in "01"}
        for name, arguments in {
            "default": {},
            "fp16": {"fp16": True, "gradient_accumulation_steps": 2},
            "unfiltered": {"logging_nan_inf_filter": False},
        }.items()
    }
    print("\n" + json.dumps(found | {"failure": step_of_failure()}))
