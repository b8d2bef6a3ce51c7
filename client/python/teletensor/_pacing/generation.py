"""Has transformers' own decoding loop run with the stop check of stop_check.py.

That loop, `GenerationMixin._sample`, does greedy search and sampling. It makes its check by calling
`StopCheck(streamer)`, so ours is passed in as the streamer, and that name then hands it back.
"""

import functools
import inspect
import math
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from teletensor import _explain
from teletensor._pacing import surplus, switch
from teletensor._pacing.lead import Lead
from teletensor._pacing.stop_check import LateStopCheck, dismiss_failures
from teletensor.errors import Error

_leads: weakref.WeakKeyDictionary[torch.nn.Module, Lead] = weakref.WeakKeyDictionary()


class _Call:
    """One call of the loop, with its arguments by name."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.model, self.prompt = given["self"], given["input_ids"]
        self.config, self.streamer = given["generation_config"], given["streamer"]
        self._given, self._inputs = given, given["model_kwargs"]
        names = ("cache", "past_key_values", "cache_params")
        self.cache = next((self._inputs[name] for name in names if name in self._inputs), None)
        is_callers = getattr(self.cache, "_is_user_defined", False)
        is_returned = self.config.return_dict_in_generate and self._inputs.get("use_cache")
        self._shows_cache = bool(is_callers or is_returned)
        self._layers = surplus.growing_layers(self.cache) if self._shows_cache else None
        tensors = (*self.model.parameters(), self.prompt)
        self.residents = {tensor.device: tensor for tensor in tensors if tensor.numel() > 0}
        """One tensor for each device that the loop uses."""

    def obstacle(self) -> str | None:
        if not switch.is_on():
            return "TELETENSOR_PACING is off"
        if self._given["synced_gpus"] or self.config.is_assistant:
            return "it keeps step with other ranks or another model"
        if any(
            device.type != "remote" or type(tensor.data) is not torch.Tensor
            for device, tensor in self.residents.items()
        ):
            return "some weights are sharded, or not on a remote device"
        if self._shows_cache and self._layers is None:
            return "its cache is yours or is returned, and is of a kind that can't be taken back"
        rules = [*self._given["logits_processor"], *self._given["stopping_criteria"]]
        return surplus.obstacle(self.model, rules)

    def make_check(self) -> LateStopCheck:
        traces = surplus.Traces(list(self.residents), self._layers)
        lead = _leads.setdefault(self.model, Lead())
        return LateStopCheck(self.streamer, lead, traces, self._careful_length())

    def _careful_length(self) -> float:
        """The length at which the text must end, or at which the model's positions do.

        Past those a model may fail, warn, or change its rotary frequencies for good.
        """
        criteria = self._given["stopping_criteria"]
        lengths = [getattr(each, "max_length", math.inf) for each in criteria]
        text_config = self.model.config.get_text_config(decoder=True)
        positions = getattr(text_config, "max_position_embeddings", None) or -1
        if positions > 0:
            # Embeddings and a cache's earlier tokens take positions, but are not in the prompt.
            names = (
                () if self.model.config.is_encoder_decoder else ("attention_mask", "inputs_embeds")
            )
            given = [self._inputs[name] for name in names if self._inputs.get(name) is not None]
            taken = max(each.shape[1] for each in (self.prompt, *given))
            lengths.append(positions - (taken - self.prompt.shape[1]))
        return float(min(lengths, default=math.inf))


def _variables_of(loop: Callable[..., Any], error: Exception) -> dict[str, Any]:
    """The loop's local variables, as they were when it raised that."""
    frames = (frame for frame, _line in traceback.walk_tb(error.__traceback__))
    return next(frame.f_locals for frame in frames if frame.f_code is loop.__code__)


def _cache_field(module: Any) -> str:
    """The name of a result's cache, which changed in transformers 5.24."""
    fields = module.GenerateDecoderOnlyOutput.__dataclass_fields__
    return "cache" if "cache" in fields else "past_key_values"


def _result_so_far(module: Any, call: _Call, variables: dict[str, Any], steps: int) -> Any:
    """What the loop would have returned after that many steps, but for its sequences and cache."""
    if not call.config.return_dict_in_generate:
        return None
    names = {"scores": "scores", "logits": "raw_logits"}
    if call.model.config.is_encoder_decoder:
        kind = module.GenerateEncoderDecoderOutput
        own = ("decoder_attentions", "cross_attentions", "decoder_hidden_states")
        names |= {name: name for name in own}
        fields = {name: variables[name] for name in ("encoder_attentions", "encoder_hidden_states")}
    else:
        kind, fields = module.GenerateDecoderOnlyOutput, {}
        names |= {"attentions": "decoder_attentions", "hidden_states": "decoder_hidden_states"}
    fields |= {field: variables[name] and variables[name][:steps] for field, name in names.items()}
    return kind(sequences=call.prompt, **{_cache_field(module): call.cache}, **fields)


def _run_ahead(
    module: Any, loop: Callable[..., Any], bound: inspect.BoundArguments, call: _Call
) -> Any:
    check = bound.arguments["streamer"] = call.make_check()
    has_failed = False
    try:
        try:
            result = loop(*bound.args, **bound.kwargs)
        except Exception as error:
            # The stock loop may never have begun the step that has failed.
            if not (check.is_inside_step and check.had_ended_before_failure()):
                raise
            has_failed = True
            result = _result_so_far(module, call, _variables_of(loop, error), len(check.tokens))
            check.end()
    except BaseException as error:
        check.abandon()
        # Ctrl-C must not wait, and a lost session has nothing left to wait for.
        if check.surplus_steps and isinstance(error, Exception) and not isinstance(error, Error):
            dismiss_failures(list(call.residents.values()))
        raise
    if check.surplus_steps or has_failed:
        dismiss_failures(list(call.residents.values()))
        if call.config.return_dict_in_generate and call.cache is not None:
            setattr(result, _cache_field(module), call.cache)
    # The loop's own sequences have no values if a surplus step has failed. These also have known
    # values if the prompt has, so that reading them is no further wait.
    new_tokens = torch.stack(check.tokens, dim=1).to(call.prompt.device)
    sequences = torch.cat((call.prompt, new_tokens), dim=1)
    if not call.config.return_dict_in_generate:
        return sequences
    result.sequences = sequences
    return result


def patch(module: Any) -> None:
    if not switch.knows(module.__name__):
        return
    loop, stock_check = module.GenerationMixin._sample, module.StopCheck
    signature = inspect.signature(loop)

    @functools.wraps(loop)
    def sample(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return loop(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.arguments["input_ids"].device.type != "remote":
            return loop(*args, **kwargs)
        call = _Call(bound.arguments)
        if (obstacle := call.obstacle()) is None:
            return _run_ahead(module, loop, bound, call)
        with _explain.curing(f"generate waits for each token, because {obstacle}"):
            return loop(*args, **kwargs)

    class StopCheck(stock_check):  # type: ignore[misc, valid-type]
        def __new__(cls, streamer: Any = None, *args: Any, **kwargs: Any) -> Any:
            return streamer if isinstance(streamer, LateStopCheck) else super().__new__(cls)

    module.GenerationMixin._sample, module.StopCheck = sample, StopCheck
