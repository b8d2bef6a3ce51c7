"""What the benchmarks run. Nothing here imports teletensor, so the native baselines share it."""

from typing import Any

import numpy as np
import torch

BATCH_SHAPE = (4, 128)


def chain(x: torch.Tensor, ops: int) -> torch.Tensor:
    """Small ops, each needing the one before."""
    step = torch.full_like(x, 0.25)
    for _ in range(ops // 4):
        x = ((x + step) * 0.5).relu() - step
    return x


def small_gpt(
    width: int = 64, layers: int = 2, words: int = 512, head_width: int = 32, positions: int = 128
) -> Any:
    """GPT-2's architecture, with seeded random weights and no dropout."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=words,
        n_positions=positions,
        n_embd=width,
        n_layer=layers,
        n_head=width // head_width,
        bos_token_id=0,
        eos_token_id=0,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    return seeded(transformers.GPT2LMHeadModel(config))


def small_llama(layers: int = 32) -> Any:
    """Llama's architecture, so narrow that its kernels take no longer than their launches."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return seeded(transformers.LlamaForCausalLM(config))


def small_resnet() -> Any:
    """ResNet-18's layers, with 4 to 32 channels."""
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[4, 8, 16, 32],
        depths=[2, 2, 2, 2],
        layer_type="basic",
        num_labels=10,
    )
    torch.manual_seed(0)
    return transformers.ResNetForImageClassification(config)


def seeded(model: Any) -> Any:
    """Gives a model's matrices the same values in every version of PyTorch."""
    draws = np.random.default_rng(0)
    for weight in model.parameters():
        if weight.dim() == 2:
            values = 0.02 * draws.standard_normal(weight.shape, np.float32)
            weight.detach().copy_(torch.from_numpy(values))
    return model


def train_step(model: Any, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss: torch.Tensor = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    return loss


def generate(model: Any, prompt: torch.Tensor, tokens: int) -> Any:
    prompt = prompt.to(model.device)
    return model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
    )
