"""Runs Lightning with and without pacing, and prints its metrics and how often its steps wait."""

import itertools
import json
import os
import tempfile

import torch

import teletensor

teletensor.connect()  # Lightning is then patched while it is still being imported.

import lightning  # noqa: E402
from lightning.pytorch import callbacks, loggers  # noqa: E402

STEPS = 12


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.waits, self.asked = [], []

    def training_step(self, batch):
        self.waits.append(teletensor.stats().round_trips)
        loss = (self.weight * batch.float()).square().sum()
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log("weight", self.weight, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if index == 8:
            self.asked.append(dict(self.trainer.progress_bar_metrics))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Logger(loggers.CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.rows = [*getattr(self, "rows", ()), (step, metrics)]


class Bar(callbacks.TQDMProgressBar):
    def get_metrics(self, *args):
        metrics = super().get_metrics(*args)
        self.shown = [*getattr(self, "shown", ()), metrics.get("loss_step")]
        return metrics


def train(pacing, bar):
    os.environ["TELETENSOR_PACING"] = pacing
    teletensor.connect()
    model, logger = Model(), Logger(folder)
    trainer = lightning.Trainer(
        **{"max_epochs": 1, "devices": 1, "enable_checkpointing": False},
        **{"logger": logger, "log_every_n_steps": 5, "callbacks": bar, "gradient_clip_val": 1},
    )
    trainer.fit(model, torch.utils.data.DataLoader([1 + step / 8 for step in range(STEPS)]))
    return {
        "results": [model.weight.item(), model.asked, logger.rows, trainer.progress_bar_metrics],
        "shown": bar and bar.shown,
        "waits": [after - before for before, after in itertools.pairwise(model.waits)],
    }


with tempfile.TemporaryDirectory() as folder:
    found = [train("0", Bar()), train("1", Bar()), train("1", bar=None)]
    print("\n" + json.dumps(found))
