"""What the steps after the end of a text leave behind, and how that is taken back.

`Traces` has all that it can take back. `obstacle` finds what else could tell that they had run.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from teletensor import _C

# Their modules and hooks keep nothing from one step of inference to the next.
_LIBRARIES = ("torch.nn.", "transformers.", "peft.", "timm.")
# These keep nothing either, and don't read their tensors, which would be a wait for each token.
_PROCESSORS = """
    EncoderRepetitionPenaltyLogitsProcessor EpsilonLogitsWarper
    ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor
    InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor MinPLogitsWarper NoBadWordsLogitsProcessor
    NoRepeatNGramLogitsProcessor RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor
    SuppressTokensAtBeginLogitsProcessor SuppressTokensLogitsProcessor TemperatureLogitsWarper
    TopKLogitsWarper TopPLogitsWarper TypicalLogitsWarper
"""
_CRITERIA = "EosTokenCriteria MaxLengthCriteria MaxTimeCriteria StopStringCriteria"
_RULES = frozenset((_PROCESSORS + _CRITERIA).split())
# An update gives these new tensors, and leaves the old ones as they were.
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def stock_name(value: object) -> str | None:
    """The name of its class, if that is one of transformers' own."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("transformers.") else None


def obstacle(model: torch.nn.Module, rules: list[Any]) -> str | None:
    """Why the model, or its processors and criteria, must not run a surplus step."""
    for rule in rules:
        if stock_name(rule) not in _RULES:
            return f"it has a {type(rule).__name__}"
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return "there is a hook on all modules"
    for module in model.modules():
        if module.training:
            return "the model is in training mode; call model.eval()"
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        for code in (type(module), module.forward, *hooks):
            if not str(getattr(code, "__module__", "")).startswith(_LIBRARIES):
                return f"its {type(module).__name__} runs code or a hook that is not a library's"
    return None


def growing_layers(cache: Any) -> list[Any] | None:
    """The list of the layers that each step adds to, if their steps can be taken back."""
    if stock_name(cache) == "EncoderDecoderCache":
        cache = cache.self_attention_cache  # The other half is filled once, by the first step.
    if stock_name(cache) != "DynamicCache" or cache.offloading:
        return None
    kinds = [cache.layer_class_to_replicate()] if cache.layer_class_to_replicate else []
    layers: list[Any] = cache.layers
    return layers if all(stock_name(layer) in _LAYERS for layer in (*layers, *kinds)) else None


@dataclasses.dataclass(frozen=True)
class Mark:
    """The state after one step."""

    seeds: list[int]
    offsets: list[int]
    own_draws: int
    layers: list[dict[str, Any]]


class Traces:
    """The devices' random generators, and the cache if the caller will see it.

    A mark holds on to the cache's tensors. Cropping the last ones instead would take no memory,
    but they have no values if a surplus step has failed, as one that embeds the padding may.
    """

    def __init__(self, devices: list[torch.device], layers: list[Any] | None) -> None:
        self._generators = [_C.default_generator(device.index) for device in devices]
        self._layers = layers
        self._length = self._cache_length()
        self._is_cache_in_use = True

    def mark(self) -> Mark:
        """Comes after each step."""
        # A model may put a new cache in place of the one that it was given.
        length, self._length = self._length, self._cache_length()
        self._is_cache_in_use = self._layers is None or self._length > length
        layers = [dict(vars(layer)) for layer in self._layers or ()]
        return Mark(self._seeds(), self._offsets(), _C.draws_of_this_thread(), layers)

    def can_hold_mark(self) -> bool:
        """Whether the last mark can be kept while another step runs, and be returned to."""
        sizes: dict[torch.device, int] = {}
        for tensor in self._cache_tensors():
            sizes[tensor.device] = sizes.get(tensor.device, 0) + tensor.nbytes
        # The step makes one more copy of the cache, and as much again is left for its own needs.
        has_room = all(_C.has_room(device.index, 2 * size) for device, size in sizes.items())
        return has_room and self._is_cache_in_use

    def return_to(self, mark: Mark) -> None:
        for layer, attributes in zip(self._layers or (), mark.layers, strict=False):
            vars(layer).update(attributes)
        # If another thread has drawn too, going back would give it the same numbers again.
        drawn = sum(self._offsets()) - sum(mark.offsets)
        if drawn == _C.draws_of_this_thread() - mark.own_draws and self._seeds() == mark.seeds:
            for generator, offset in zip(self._generators, mark.offsets, strict=True):
                generator.set_offset(offset)

    def _seeds(self) -> list[int]:
        return [generator.initial_seed() for generator in self._generators]

    def _offsets(self) -> list[int]:
        return [generator.get_offset() for generator in self._generators]

    def _cache_length(self) -> int:
        return int(self._layers[0].get_seq_length()) if self._layers else 0

    def _cache_tensors(self) -> Iterator[torch.Tensor]:
        for layer in self._layers or ():
            if layer.is_initialized:
                yield from (layer.keys, layer.values)
