"""Removes the waits that libraries add to each token and each training step."""

from teletensor._imports import when_imported
from teletensor._pacing import generation, lightning, trainer


def install() -> None:
    when_imported("transformers.generation.utils", generation.patch)
    when_imported("transformers.trainer", trainer.patch)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(package, lightning.patch)
