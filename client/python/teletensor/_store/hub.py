"""Models of transformers whose weights go from a hub straight to the server."""

import contextlib
import copy
import importlib
import re
from pathlib import Path
from typing import Any

import torch

from teletensor import _C, remote
from teletensor._store import entries, nests

# These say where the laptop finds the model's small files.
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies")
_UNSUPPORTED = ("config", "device_map", "gguf_file", "quantization_config", "subfolder", "variant")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LARGE_BYTES = 1 << 20


def from_pretrained(
    cls: Any,
    repository: str,
    *,
    device: remote.DeviceLike = None,
    revision: str = "main",
    token: str | bool | None = None,
    **options: Any,
) -> Any:
    """As `cls.from_pretrained(repository, **options).to(device)`, but no weight crosses the link.

    The server fetches them once from its operator's hub, and keeps them in the user's store. It
    gets a token only if you pass one, or True for the one that you have logged in with.
    """
    transformers = importlib.import_module("transformers")
    if not (hasattr(cls, "from_config") or hasattr(cls, "can_generate")):
        raise TypeError(
            "teletensor.from_pretrained takes a model's class, such as AutoModelForCausalLM, and "
            "then a repository; load a tokenizer or a config with its own from_pretrained"
        )
    if unsupported := [name for name in _UNSUPPORTED if options.get(name) is not None]:
        raise TypeError(
            f"teletensor.from_pretrained takes no `{unsupported[0]}`; leave it out, or use the "
            "class's own from_pretrained, which sends the weights from this machine"
        )
    if not isinstance(repository, str) or Path(repository, "config.json").exists():
        raise ValueError(
            f"{str(repository)!r} is on this machine; use the class's own from_pretrained once, "
            "and keep its state_dict on the server with teletensor.save"
        )
    index = remote.index_of(device)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    hub |= {"revision": revision, "token": token}
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    trust = {"trust_remote_code": options.pop("trust_remote_code", None)}
    config, options = transformers.AutoConfig.from_pretrained(
        repository, return_unused_kwargs=True, **hub, **trust, **options
    )
    hub["revision"] = getattr(config, "_commit_hash", None) or revision
    name = _pull(index, repository, hub["revision"], token)

    # An Auto class would look on the hub for adapters, so the model's own class is used.
    if not issubclass(cls, transformers.PreTrainedModel):
        with torch.device("meta"):
            empty = cls.from_config(copy.deepcopy(config), **trust)
        cls, config = type(empty), config if type(empty.config) is type(config) else empty.config
    if cls.can_generate() and "generation_config" not in options:
        options["generation_config"] = _generation_config(transformers, repository, hub)
    entry = entries.Entry(name, index)
    weights = _load_weights(entry, cls, config, dtype)
    placement = {"device_map": {"": entry.device}} if _has_accelerate() else {}
    model = cls.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, **placement, **options
    )
    first = model[0] if isinstance(model, tuple) else model  # With `output_loading_info`.
    first.to(entry.device)
    first.name_or_path = first.config.name_or_path = repository
    return model


def _has_accelerate() -> bool:
    return bool(importlib.import_module("transformers.utils").is_accelerate_available())


def _pull(index: int, repository: str, revision: str, token: str | bool | None) -> str:
    secret = importlib.import_module("huggingface_hub").get_token() if token is True else token
    if token is True and not secret:
        raise ValueError("token=True needs a login; run `hf auth login`, or set HF_TOKEN")
    bars = importlib.import_module("transformers.utils.logging")
    with contextlib.ExitStack() as stack:
        shown: list[Any] = []

        def show(done_bytes: int, total_bytes: int) -> None:
            if not shown:
                title = f"The server fetches {repository}"
                bar = bars.tqdm(desc=title, total=total_bytes, unit="B", unit_scale=True)
                shown.extend((stack.enter_context(bar), 0))
            shown[0].update(done_bytes - shown[1])
            shown[1] = done_bytes

        return _C.pull(index, repository, revision, (secret or "").strip(), show)


def _generation_config(transformers: Any, repository: str, hub: dict[str, Any]) -> Any:
    read = transformers.GenerationConfig.from_pretrained
    try:
        return read(repository, **hub)
    except OSError:
        return read(repository, config_file_name="config.json", _from_model_config=True, **hub)


def _load_weights(
    entry: entries.Entry, cls: Any, config: Any, dtype: str | torch.dtype
) -> dict[str, torch.Tensor]:
    """Large matrices are converted one by one, so that the model is never there in both dtypes.

    transformers converts the rest, since only it knows which must stay in float32.
    """
    wanted = nests.dtype_named(dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    if wanted not in _FLOATS or getattr(config, "quantization_config", None):
        wanted = "auto"
    kept = [*(cls._keep_in_fp32_modules or ()), *(cls._keep_in_fp32_modules_strict or ())]
    weights = {}
    with contextlib.closing(entry.file):
        for key, stored in sorted(entry.tensors.items(), key=lambda item: item[1].begin):
            weights[key] = entry.load(key, entry.device)
            is_plain = stored.dtype in _FLOATS and len(stored.shape) > 1
            if (
                isinstance(wanted, torch.dtype)
                and is_plain
                and stored.size_bytes >= _LARGE_BYTES
                and not any(re.search(pattern.replace("*", ".*"), key) for pattern in kept)
            ):
                weights[key] = weights[key].to(wanted)
    remote.synchronize(entry.device)
    return weights
