"""`generate` runs ahead of its check for the end of the text, and gives what the stock loop gives.

The stock loop runs on the same device, with TELETENSOR_PACING off, so results must be identical.
"""

import concurrent.futures
import contextlib
import copy
import string
import sys
import threading
import types

import pytest
import torch

import teletensor
from harness import eventually, invite, run_script, through_relay
from teletensor._pacing import generation, lead, surplus, switch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = [
    pytest.mark.usefixtures("known_values"),
    pytest.mark.skipif(not switch.knows("transformers"), reason="this version isn't paced"),
]

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 100}
DECODER = {"intermediate_size": 16, "num_key_value_heads": 1, "initializer_range": 0.5}
FAMILIES = {
    "GPT2": {"initializer_range": 0.5, "n_positions": 32},
    "Llama": DECODER,
    "Mistral": DECODER | {"sliding_window": 4},
    # It puts a new cache in place of the old one in the step after the text's last.
    "Phi3": DECODER | {"original_max_position_embeddings": 10, "pad_token_id": 0},
    "T5": {"num_decoder_layers": 2, "decoder_start_token_id": 0, "d_ff": 16, "d_kv": 8},
}
EVERYTHING = {"return_dict_in_generate": True} | {
    f"output_{name}": True for name in ("scores", "logits", "attentions", "hidden_states")
}
PROMPT = torch.tensor([[3, 4, 5, 6], [0, 0, 7, 8]])
LENGTH = 7  # Of the texts that `ending_early` makes.


class Streamer:
    def __init__(self, fail_at=None, error=None):
        self.seen, self._fail_at, self._error = [], fail_at, error

    def put(self, tokens):
        self.seen.append(tokens.tolist())
        if len(self.seen) == self._fail_at:
            raise self._error

    def end(self):
        self.seen.append("end")


@pytest.fixture(scope="module")
def far(shared_server, known_values):
    relay, link = through_relay(shared_server.link)
    return types.SimpleNamespace(relay=relay, link=link, device=teletensor.connect(link))


@contextlib.contextmanager
def loop(far, *, paced):
    """Only the loop that runs ahead needs a distant server."""
    far.relay.set_speed(25 if paced else 0, None)
    switch.turn(on=paced)
    try:
        yield
    finally:
        switch.turn(on=True)
        far.relay.set_speed(0, None)


def built(family, device, attention="eager", **more):
    """Its `steps` counts the loop's steps, as a hook would if that didn't turn pacing off."""
    torch.manual_seed(0)
    settings = SIZES | FAMILIES[family] | {"bos_token_id": 1, "eos_token_id": None} | more
    config = getattr(transformers, f"{family}Config")(**settings, attn_implementation=attention)
    task = "Seq2SeqLM" if family == "T5" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval().to(device)
    update, model.steps = model._update_model_kwargs_for_generation, 0

    def count(*args, **kwargs):
        model.steps += 1
        return update(*args, **kwargs)

    model._update_model_kwargs_for_generation = count
    return model


def inputs_for(model, rows=1, **more):
    prompt = PROMPT[:rows].to(model.device)
    inputs = {"input_ids": prompt, "attention_mask": (prompt != 0).long()}
    return inputs | {"max_new_tokens": 24, "pad_token_id": 0} | more


def ending_early(far, model, inputs):
    """The inputs, with end tokens that stop each row within LENGTH steps."""
    with loop(far, paced=False):
        torch.manual_seed(1)
        text = model.generate(
            **inputs | {"max_new_tokens": LENGTH, "return_dict_in_generate": False}
        )
    return inputs | {"eos_token_id": text[:, -1].tolist()}


def state_of(cache):
    if hasattr(cache, "self_attention_cache"):
        return [state_of(cache.self_attention_cache), state_of(cache.cross_attention_cache)]
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


def outcome(model, inputs, streamer=None):
    """All that a caller can see of a call, and its steps."""
    streamer, model.steps = streamer or Streamer(), 0
    inputs = inputs | {
        name: copy.deepcopy(inputs[name]) for name in {"past_key_values"} & {*inputs}
    }
    torch.manual_seed(1)
    seen = {}
    try:
        result = model.generate(**inputs, streamer=streamer)
        seen = {"sequences": result} if torch.is_tensor(result) else dict(result)
    except (LookupError, KeyboardInterrupt) as error:
        streamer.seen.append(type(error))
    cache = seen.pop("past_key_values", inputs.get("past_key_values"))
    if (cache := seen.pop("cache", cache)) is not None:  # Its name from transformers 5.24 on.
        seen["cache"] = state_of(cache)
    seen["random state"] = torch.remote.get_rng_state_all()
    return teletensor.to_cpu(seen), streamer.seen, model.steps


def assert_runs_ahead_unseen(far, model, inputs, new_streamer=Streamer, extra_steps=1):
    """A busy machine may be too slow to get ahead, so it tries until the steps have been run."""
    with loop(far, paced=False):
        expected, streamed, steps = outcome(model, inputs, new_streamer())

    def has_had_surplus():
        with loop(far, paced=True):
            actual = outcome(model, inputs, new_streamer())
        torch.testing.assert_close(actual[0], expected, rtol=0, atol=0)
        assert actual[1] == streamed
        return actual[2] >= steps + extra_steps

    eventually(has_had_surplus, seconds=60)
    return streamed


def assert_stock_loop_runs(far, model, inputs, reason):
    with loop(far, paced=False):
        expected = outcome(model, inputs)
    with loop(far, paced=True), teletensor.explain() as explanation:
        actual = outcome(model, inputs)
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert actual[1:] == expected[1:]
    assert any(reason in cost.cure for cost in explanation.costs)


@pytest.mark.parametrize(
    ("family", "rows", "options"),
    [
        ("GPT2", 1, {}),
        ("GPT2", 2, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, **EVERYTHING}),
        ("Llama", 2, {"no_repeat_ngram_size": 2, **EVERYTHING}),
        ("Llama", 1, {"do_sample": True, "num_return_sequences": 3, "use_cache": False}),
        ("Llama", 1, {"cache_implementation": "static"}),
        ("Mistral", 2, {"do_sample": True, **EVERYTHING}),
        ("Phi3", 1, {"no_repeat_ngram_size": 1, "return_dict_in_generate": True}),
        ("T5", 2, {"do_sample": True, **EVERYTHING}),
    ],
)
def test_surplus_steps_leave_no_trace(far, family, rows, options):
    # Fused attention gives no weights. It takes a seed, so even a greedy step moves the generator.
    model = built(family, far.device, "eager" if "output_attentions" in options else "sdpa")
    inputs = ending_early(far, model, inputs_for(model, rows, **options))
    streamed = assert_runs_ahead_unseen(far, model, inputs)
    assert 2 < len(streamed) <= LENGTH + 2


def test_greedy_tokens_equal_the_cpus_and_most_steps_dont_wait(far):
    model = built("Llama", "cpu", "sdpa")
    expected = model.generate(**inputs_for(model, 2, eos_token_id=99, min_new_tokens=24))
    inputs = inputs_for(model.to(far.device), 2, eos_token_id=99, min_new_tokens=24)

    def waits_seldom():
        before, model.steps = teletensor.stats(far.device), 0
        with loop(far, paced=True):
            assert model.generate(**inputs).cpu().equal(expected)
        assert model.steps == 24
        return (teletensor.stats(far.device) - before).round_trips <= 6

    eventually(waits_seldom, seconds=60)


def test_a_stop_string_ends_the_text(far):
    letters = {letter: index for index, letter in enumerate(string.printable)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    model = built("Llama", far.device)
    inputs = inputs_for(model, no_repeat_ngram_size=1, tokenizer=tokenizer)
    stop = tokenizer.decode(model.generate(**inputs)[0, 8:10].tolist())
    assert len(assert_runs_ahead_unseen(far, model, inputs | {"stop_strings": stop})) == 6 + 2


def test_a_model_on_two_devices_has_both_generators_wound_back():
    with teletensor.local_server(2) as server:
        relay, link = through_relay(server.link)
        pair = types.SimpleNamespace(relay=relay, device=teletensor.connect(link))
        second = torch.device("remote", pair.device.index + 1)
        model = built("Llama", "cpu", "sdpa")
        places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "lm_head"), pair.device)
        places |= dict.fromkeys(("model.layers.1", "model.norm", "model.rotary_emb"), second)
        pytest.importorskip("accelerate").dispatch_model(model, places)
        inputs = ending_early(pair, model, inputs_for(model, do_sample=True))
        assert_runs_ahead_unseen(pair, model, inputs | {"return_dict_in_generate": True})


def test_a_callers_cache_is_left_as_the_stock_loop_leaves_it(far):
    model = built("Mistral", far.device)
    inputs = ending_early(far, model, inputs_for(model, do_sample=True))
    cache = transformers.DynamicCache(config=model.config)
    assert_runs_ahead_unseen(far, model, inputs | {"past_key_values": cache})


@pytest.mark.parametrize("family", ["GPT2", "T5"])
def test_a_surplus_step_that_fails_on_the_server_is_forgotten(far, family):
    model = built(family, far.device)
    inputs = ending_early(far, model, inputs_for(model, do_sample=True, **EVERYTHING))
    # The second surplus step embeds the padding, which is not in the vocabulary.
    assert_runs_ahead_unseen(far, model, inputs | {"pad_token_id": 1000}, extra_steps=2)


@pytest.mark.parametrize("family", ["GPT2", "T5"])
def test_a_surplus_step_that_runs_out_of_memory_is_forgotten(far, family):
    model = built(family, far.device)
    inputs = ending_early(far, model, inputs_for(model, do_sample=True, **EVERYTHING))
    with loop(far, paced=False):
        _, _, steps = outcome(model, inputs)
    count = model._update_model_kwargs_for_generation

    def run_out_of_memory(*args, **kwargs):
        updated = count(*args, **kwargs)
        if model.steps > steps:
            torch.empty(1 << 48, device=far.device)
        return updated

    model._update_model_kwargs_for_generation = run_out_of_memory
    assert_runs_ahead_unseen(far, model, inputs)


def test_a_step_of_the_text_that_fails_raises_after_the_tokens_before_it(far):
    model = built("GPT2", far.device)
    inputs = inputs_for(model, 2, do_sample=True)
    with loop(far, paced=False):
        torch.manual_seed(1)
        first_rows_end = model.generate(**inputs)[0, 8].item()
    inputs |= {"eos_token_id": first_rows_end, "pad_token_id": 1000}
    assert assert_runs_ahead_unseen(far, model, inputs)[-1] is IndexError


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_interrupted_call_is_at_the_last_streamed_token(far, error):
    model = built("Llama", far.device)
    cache = transformers.DynamicCache(config=model.config)
    inputs = inputs_for(model, do_sample=True, eos_token_id=99, past_key_values=cache)
    streamed = assert_runs_ahead_unseen(far, model, inputs, lambda: Streamer(6, error))
    assert streamed[6:] == [error]


def test_no_surplus_step_goes_past_the_models_positions(far):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = built("Llama", far.device, max_position_embeddings=4 + LENGTH, rope_parameters=rope)
    inputs = ending_early(far, model, inputs_for(model, no_repeat_ngram_size=1))
    for _ in range(2):
        with loop(far, paced=True):
            assert outcome(model, inputs)[2] == LENGTH
    assert model.model.rotary_emb.max_seq_len_cached == 4 + LENGTH


def test_a_cache_that_fills_the_device_is_not_held_twice(server):
    relay, link = through_relay(invite(server.state, "ana", "--memory", "12MiB"))
    small = types.SimpleNamespace(relay=relay, device=teletensor.connect(link))
    model = built("Llama", small.device, num_hidden_layers=16, head_dim=512)
    prompt = torch.arange(2, 92)[None].to(small.device)  # Its cache takes 6 MiB.
    inputs = {"input_ids": prompt, "max_new_tokens": 20, "no_repeat_ngram_size": 1}
    inputs = ending_early(small, model, inputs | {"pad_token_id": 0})
    with loop(small, paced=True):
        model.steps = 0
        cache = model.generate(**inputs, return_dict_in_generate=True).past_key_values
    assert (model.steps, cache.get_seq_length()) == (LENGTH, 90 + LENGTH - 1)


def test_what_could_see_a_surplus_step_gets_the_stock_loop(far):
    class Watching(transformers.LogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores

    class Stopping(transformers.EosTokenCriteria):
        pass

    model = built("Llama", far.device)
    inputs = ending_early(far, model, inputs_for(model, no_repeat_ngram_size=1))
    for more, reason in (
        ({"logits_processor": [Watching()]}, "has a Watching"),
        ({"stopping_criteria": [Stopping(99)]}, "has a Stopping"),
        ({"cache_implementation": "static", "return_dict_in_generate": True}, "its cache"),
    ):
        assert_stock_loop_runs(far, model, inputs | more, reason)
    with model.lm_head.register_forward_hook(lambda *call: None):
        assert_stock_loop_runs(far, model, inputs, "its Linear runs code or a hook")
    assert_stock_loop_runs(far, model.train(), inputs, "training mode")


def test_an_unknown_version_is_left_alone(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.170.0")
    module = types.ModuleType("transformers.generation.utils")
    module.StopCheck, module.GenerationMixin = object, types.SimpleNamespace(_sample=print)
    generation.patch(module)
    assert (module.StopCheck, module.GenerationMixin._sample) == (object, print)


def test_threads_generate_side_by_side(far):
    model = built("Llama", far.device)
    inputs = ending_early(far, model, inputs_for(model, no_repeat_ngram_size=1))
    with loop(far, paced=False):
        _, expected, _ = outcome(model, inputs)
    streamers = [Streamer() for _ in range(3)]
    threads = [
        threading.Thread(target=model.generate, kwargs=inputs | {"streamer": each})
        for each in streamers
    ]
    with loop(far, paced=True):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [each.seen for each in streamers] == [expected] * 3


def test_the_generator_is_not_wound_back_over_another_threads_draw(device):
    traces = surplus.Traces([device], layers=None)
    mark = traces.mark()
    first = torch.rand(4, device=device)
    traces.return_to(mark)
    mark = traces.mark()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert other.submit(torch.rand, 4, device=device).result().equal(first)
    traces.return_to(mark)
    assert not torch.rand(4, device=device).equal(first)


def test_a_pipeline_streams_to_another_thread_under_cudas_name(far):
    script = """
        import threading, tokenizers, torch, transformers, teletensor
        words = tokenizers.models.WordLevel({f"w{i}": i for i in range(100)}, "w0")
        backend = tokenizers.Tokenizer(words)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        sizes = {"n_layer": 1, "n_head": 1, "n_embd": 16, "vocab_size": 100}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).eval()

        def write(where, **more):
            streamer = transformers.TextIteratorStreamer(tokenizer, timeout=60)
            parts = {"model": model, "tokenizer": tokenizer, "device": where}
            pipe = transformers.pipeline("text-generation", **parts)
            more |= {"max_new_tokens": 20, "do_sample": False, "no_repeat_ngram_size": 1}
            texts = []
            run = lambda: texts.extend(pipe("w3 w4", streamer=streamer, **more))
            (thread := threading.Thread(target=run)).start()
            streamed = list(streamer)
            thread.join()
            return texts[0]["generated_text"], streamed

        end = int(write("cpu")[0].split()[9][1:])
        expected = write("cpu", eos_token_id=end)
        teletensor.use_as_cuda()
        with teletensor.explain() as explanation:
            assert write("cuda", eos_token_id=end) == expected
        causes = {cost.cause for cost in explanation.costs if cost.round_trips}
        print(len(expected[0].split()), *causes)
    """
    with loop(far, paced=True):
        assert run_script(script, far.link).endswith("10 token")


@pytest.mark.parametrize(
    ("round_trip_ms", "step_ms", "steps"), [(0.1, 13, 1), (40, 13, 5), (40, 200, 1), (500, 1, 32)]
)
def test_the_lead_covers_a_round_trip_and_grows_a_step_at_a_time(round_trip_ms, step_ms, steps):
    gaps = [step_ms / 1e3] * 5 + [0, 1]  # A burst and a pause change nothing.
    assert lead.steps_for(round_trip_ms / 1e3, gaps, steps_now=40) == steps
    assert lead.steps_for(round_trip_ms / 1e3, gaps, steps_now=1) == min(steps, 2)
