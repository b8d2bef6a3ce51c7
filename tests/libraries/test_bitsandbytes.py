"""bitsandbytes defines its ops in Python, and those for any device run as plain ops."""

import os

import teletensor
from harness import run_script


def test_a_model_loads_in_four_bits_and_takes_a_qlora_step(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.environ["TELETENSOR_TEST_REFERENCES"], prepend=os.pathsep)
    script = f"""
        import torch, teletensor
        teletensor.use_as_cuda()
        import peft, transformers
        sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, vocab_size=99)
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
        transformers.LlamaForCausalLM(config).save_pretrained("{tmp_path}")
        tokens = torch.randint(99, (2, 16))
        packing = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )

        def outcome(where):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                "{tmp_path}", quantization_config=packing, device_map=where
            )
            packed = model.model.layers[0].mlp.up_proj.weight
            assert (packed.dtype, packed.numel()) == (torch.uint8, 64 * 128 // 2)
            model = peft.prepare_model_for_kbit_training(model)
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
            adapters = [each for each in model.parameters() if each.requires_grad]
            draws = torch.Generator().manual_seed(1)
            for each in adapters:
                each.data.copy_(torch.randn(each.shape, generator=draws) / 20)
            optimizer, losses = torch.optim.SGD(adapters, lr=1), []
            for _ in range(2):
                optimizer.zero_grad()
                losses.append(model.train()(tokens.to(where), labels=tokens.to(where)).loss)
                losses[-1].backward()
                optimizer.step()
            return packed.device.type, torch.stack(losses).cpu()

        _, expected = outcome("cpu")
        where, losses = outcome("cuda")
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-3)
        print(where, bool(losses[1] < losses[0] - 0.01), teletensor.stats().ops > 500)
    """
    with teletensor.local_server() as server:
        assert run_script(script, server.link) == "remote True True"
