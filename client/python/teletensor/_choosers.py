"""Keeps libraries that pick a device by themselves from picking this machine's.

Each picks from a fixed list that has no place for a remote device. So when one is about to pick,
the server takes CUDA's name, as with `use_as_cuda`. A program that names a device is left alone.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

import teletensor
from teletensor._imports import when_imported

Arguments = dict[str, Any]


def _take_cudas_name() -> None:
    if teletensor._cuda.is_patched():
        return
    if torch.cuda.is_available():
        print(
            "teletensor: a library is choosing its device, so from here on 'cuda' means the "
            "server's GPUs, and not this machine's",
            file=sys.stderr,
        )
    teletensor._cuda.patch()


def _accelerate_wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes", "on")


def _state_picks(given: Arguments) -> bool:
    is_set_up = given["self"]._shared_state
    has_device = "ACCELERATE_TORCH_DEVICE" in os.environ
    return not (is_set_up or has_device or given.get("cpu") or _accelerate_wants_cpu())


def _accelerator_picks(given: Arguments) -> bool:
    has_device = "ACCELERATE_TORCH_DEVICE" in os.environ
    asked_before = sys.modules["accelerate.state"].PartialState._shared_state.get("_cpu")
    return not (has_device or asked_before or given.get("cpu") or _accelerate_wants_cpu())


def _arguments_pick(given: Arguments) -> bool:
    return not (given["self"].use_cpu or _accelerate_wants_cpu())


def _trainer_picks(given: Arguments) -> bool:
    """Its arguments may have been made, and have picked, before the program connected."""
    arguments = given.get("args")
    if arguments is None or not _arguments_pick({"self": arguments}):
        return False
    if not teletensor._cuda.is_patched():
        _take_cudas_name()
        arguments.__dict__.pop("_setup_devices", None)
        arguments.device  # noqa: B018  # It picks again.
    return True


def _pipeline_picks(given: Arguments) -> bool:
    return given.get("device") is None and not getattr(given["model"], "hf_device_map", None)


def _spreads_model(given: Arguments) -> bool:
    return given.get("device_map") in ("auto", "balanced", "balanced_low_0", "sequential")


def _always(given: Arguments) -> bool:
    return True


_LIGHTNING = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}
# A module, a class and its method, and whether a call with those arguments will pick a device.
_CHOOSERS: list[tuple[str, str, str, Callable[[Arguments], bool]]] = [
    ("accelerate.state", "PartialState", "__init__", _state_picks),
    ("accelerate.accelerator", "Accelerator", "__init__", _accelerator_picks),
    ("transformers.training_args", "TrainingArguments", "__post_init__", _arguments_pick),
    ("transformers.trainer", "Trainer", "__init__", _trainer_picks),
    ("transformers.pipelines.base", "Pipeline", "__init__", _pipeline_picks),
    ("transformers.modeling_utils", "PreTrainedModel", "from_pretrained", _spreads_model),
    ("sentence_transformers.base.model", "BaseModel", "get_device_name", _always),
    *(
        (module, owner, method, _always)
        for module, owner in _LIGHTNING.items()
        for method in ("_choose_auto_accelerator", "_choose_gpu_accelerator_backend")
    ),
]


def _wrap(owner: str, name: str, picks: Callable[[Arguments], bool], module: ModuleType) -> None:
    method = inspect.getattr_static(getattr(module, owner, None), name, None)
    if method is None:  # This version of the library has no such method.
        return
    function = getattr(method, "__func__", method)
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if picks(dict(zip(names, args, strict=False)) | kwargs):
            _take_cudas_name()
        return function(*args, **kwargs)

    setattr(getattr(module, owner), name, wrapper if method is function else type(method)(wrapper))


def install() -> None:
    for module, *chooser in _CHOOSERS:
        when_imported(module, functools.partial(_wrap, *chooser))  # type: ignore[arg-type]
