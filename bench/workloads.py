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
    model = transformers.GPT2LMHeadModel(config)
    draws = np.random.default_rng(0)  # PyTorch's own differ between its versions.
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
