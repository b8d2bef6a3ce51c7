"""transformers, accelerate, peft and timm, on small models unless trained weights prove more."""

import json
import sys
from pathlib import Path

import pytest
import torch

import teletensor
from harness import ON_GPU, run_program, run_script

pytestmark = pytest.mark.usefixtures("known_values")
transformers = pytest.importorskip("transformers")
CLOSE = {"rtol": 2e-2, "atol": 2e-2} if ON_GPU else {"rtol": 1e-4, "atol": 1e-4}
TEXT = ["The capital of France is Paris, and", "A laptop can"]
pretrained = pytest.mark.pretrained
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
ENDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def same_on_both(device, model, run):
    """`run` takes the model, and a function that moves an input to it."""
    torch.manual_seed(0)
    expected = run(model.eval(), lambda value: value)
    model.to(device)
    before = teletensor.stats(device).ops
    torch.manual_seed(0)
    actual = run(model, lambda value: value.to(device))
    assert teletensor.stats(device).ops - before > 50
    torch.testing.assert_close(actual, expected, check_device=False, **CLOSE)


def built(task, family, **sizes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def padded_batch(side="right"):
    mask = torch.tensor([[1] * 8, [1] * 3 + [0] * 5])
    mask = mask.flip(1) if side == "left" else mask
    return transformers.BatchEncoding(
        {"input_ids": torch.arange(3, 19).view(2, 8) * mask, "attention_mask": mask}
    )


def generated(model, **inputs):
    """Tokens and logits, greedily and with beams."""
    results = [
        model.generate(
            **inputs,
            **{"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True},
            num_beams=beams,
        )
        for beams in (1, 3)
    ]
    return [(result["sequences"], result["logits"]) for result in results]


@pytest.mark.parametrize(
    ("task", "family", "side"), [("CausalLM", "GPT2", "left"), ("Seq2SeqLM", "T5", "right")]
)
def test_generating(device, task, family, side):
    model = built(task, family, **SMALL, **ENDS, num_decoder_layers=2, decoder_start_token_id=0)
    same_on_both(device, model, lambda model, move: generated(model, **move(padded_batch(side))))


def test_bert(device):
    model = built("MaskedLM", "Bert", **SMALL)
    same_on_both(device, model, lambda model, move: model(**move(padded_batch())).logits)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("ViT", SMALL | {"num_hidden_layers": 4}), ("ResNet", {"hidden_sizes": [16, 32, 64, 128]})],
)
def test_image_models(device, family, sizes):
    model = built("ImageClassification", family, **sizes, num_labels=10)
    same_on_both(device, model, lambda model, move: model(move(torch.randn(1, 3, 224, 224))).logits)


def test_timm(device):
    def run(model, move):
        logits = model.train()(move(torch.randn(4, 3, 64, 64)))
        return [logits, torch.autograd.grad(logits.square().mean(), model.conv1.weight)]

    torch.manual_seed(0)
    model = pytest.importorskip("timm").create_model("resnet18", zero_init_last=False)
    same_on_both(device, model, run)


def test_whisper(device):
    sound = torch.arange(16000).mul(0.17).sin().numpy()
    extract = transformers.WhisperFeatureExtractor()
    features = extract(sound, sampling_rate=16000, return_tensors="pt").input_features

    def run(model, move):
        with torch.no_grad():
            tokens = model.generate(move(features), max_new_tokens=5)
            return [tokens, model(move(features), decoder_input_ids=tokens).logits]

    parts = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}coder_{name}": parts[name] for side in ("en", "de") for name in parts}
    tokens = ENDS | {"decoder_start_token_id": 1, "begin_suppress_tokens": [2], "vocab_size": 100}
    same_on_both(device, built("SpeechSeq2Seq", "Whisper", d_model=32, **sizes, **tokens), run)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_decoders_train_and_generate(device, family):
    def run(model, move):
        tokens = move(torch.randint(3, 100, (2, 7)))
        loss = model(tokens, labels=tokens).loss
        return [torch.autograd.grad(loss, model.parameters()), generated(model, input_ids=tokens)]

    model = built("CausalLM", family, **SMALL, intermediate_size=96, num_key_value_heads=2)
    same_on_both(device, model, run)


@pretrained
def test_sampling_repeats_with_a_seed_and_keeps_to_the_cpus_best_tokens(device):
    name = "distilbert/distilgpt2"
    local = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, device_map=device)
    assert model.lm_head.weight is model.transformer.wte.weight
    prompt, before, drawn = torch.tensor([[464, 1266]]), teletensor.stats(device).ops, []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        options = {"do_sample": True, "top_k": 5, "top_p": 0.95, "max_new_tokens": 10}
        drawn.append(model.generate(prompt.to(device), **options).cpu())
    assert teletensor.stats(device).ops - before > 1000
    assert drawn[0].equal(drawn[1])
    assert not drawn[0].equal(drawn[2])
    best = local(drawn[2]).logits[0, 1:-1].topk(5).indices
    assert (best == drawn[2][0, 2:, None]).any(1).all()


@pretrained
def test_a_pipeline(device):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    before = teletensor.stats(device).ops
    expected, actual = (
        transformers.pipeline("sentiment-analysis", name, device=where)(TEXT)
        for where in ("cpu", device)
    )
    assert teletensor.stats(device).ops - before > 100
    assert actual == [pytest.approx(each, abs=CLOSE["atol"]) for each in expected]


@pytest.fixture(scope="module")
def saved_gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = SMALL | {"num_hidden_layers": 6, "vocab_size": 1000, "n_positions": 16}
    built("CausalLM", "GPT2", **sizes, **ENDS, initializer_range=0.1).save_pretrained(folder)
    return folder


def test_a_device_map_spreads_a_model_over_devices_and_it_saves_whole(tmp_path, saved_gpt2):
    pytest.importorskip("accelerate")
    script = f"""
        import torch, transformers, teletensor
        load, name = transformers.AutoModelForCausalLM.from_pretrained, "{saved_gpt2}"
        tokens = torch.arange(8)[None]
        expected = load(name)(tokens).logits
        teletensor.use_as_cuda()
        model = load(name, device_map="auto", max_memory={{0: "1200KB", 1: "1200KB"}})
        torch.testing.assert_close(model(tokens.cuda()).logits.cpu(), expected)
        model.save_pretrained("{tmp_path}")
        torch.testing.assert_close(load("{tmp_path}")(tokens).logits, expected)
        places = sorted({{str(each.device) for each in model.parameters()}})
        print(*places, teletensor.stats().ops > 50)
    """
    with teletensor.local_server(2) as server:
        assert run_script(script, server.link) == "remote:0 remote:1 True"


def test_accelerate_trains_on_the_server_in_bfloat16(shared_server):
    pytest.importorskip("accelerate")
    script = """
        import accelerate, copy, torch, teletensor
        teletensor.use_as_cuda()
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        local, rows = torch.nn.Linear(8, 1), torch.randn(4, 8)
        loader = torch.utils.data.DataLoader(rows, 4)
        model, loader = accelerator.prepare(copy.deepcopy(local), loader)
        for batch in loader:
            accelerator.backward(model(batch).sum())
        with torch.autocast("cpu", torch.bfloat16):
            local(rows).float().sum().backward()
        torch.testing.assert_close(model.weight.grad.cpu(), local.weight.grad)
        print(batch.device, teletensor.stats().ops > 5)
    """
    assert run_script(script, shared_server.link) == "remote:0 True"


def fine_tune(base, folder, where, precision, link=""):
    script = Path(__file__).with_name("fine_tune.py")
    output = run_program(sys.executable, script, base, folder, where, precision, link=link)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def cpu_losses(tmp_path_factory, saved_gpt2):
    pytest.importorskip("peft")
    return fine_tune(saved_gpt2, tmp_path_factory.mktemp("cpu"), "cpu", "float32")["losses"]


@pytest.mark.parametrize(("precision", "dtype"), [("float32", "float32"), ("bf16", "bfloat16")])
def test_trainer_fine_tunes_saves_and_resumes(
    shared_server, saved_gpt2, tmp_path, cpu_losses, precision, dtype
):
    results = fine_tune(saved_gpt2, tmp_path, "remote", precision, shared_server.link)
    assert max(cpu_losses[-2:]) < min(cpu_losses[:2]) - 0.1
    exact = precision == "float32" and not ON_GPU
    assert results["losses"] == pytest.approx(cpu_losses, abs=1e-3 if exact else 0.1)
    assert results["resumed"] == pytest.approx(results["losses"], abs=1e-3)
    assert (results["dtypes"], results["ops"] > 3000) == ([f"torch.{dtype}"], True)
    assert (tmp_path / "checkpoint-6/adapter_model.safetensors").exists()
