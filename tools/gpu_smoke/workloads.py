"""The programs that run on a native device and then on a remote one.

Each returns its results on the CPU, and the seconds that it takes once it is warm.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

from gpu_smoke.place import require

Outcome = tuple[dict[str, Any], float]


def median_seconds(work: Callable[[], object]) -> float:
    """`work` must end by reading a result."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def make_gpt2(on_gpu: bool) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {} if on_gpu else {"n_embd": 96, "n_layer": 4, "vocab_size": 2048}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts)
    return transformers.GPT2LMHeadModel(config)


def generation(device: Any, on_gpu: bool) -> Outcome:
    """The time is for one token."""
    import torch

    tokens = 32
    model = make_gpt2(on_gpu).to(device).eval()
    prompt = torch.arange(1, 17)[None].to(device)

    def generate() -> Any:
        mask = torch.ones_like(prompt)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(prompt, attention_mask=mask, pad_token_id=0, **lengths).cpu()

    with torch.no_grad():
        results = {"logits": model(prompt).logits.cpu(), "tokens": generate()}
    return results, median_seconds(generate) / tokens


def train(model: Any, find_loss: Callable[[], Any]) -> Outcome:
    """The time is for one step, in a loop that reads every fifth loss."""
    import torch

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)

    def five_steps() -> Any:
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            loss = find_loss()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).cpu()

    losses = five_steps()
    require(losses[-1] < losses[0], f"the loss has not fallen: {losses}")
    return {"losses": losses}, median_seconds(five_steps) / 5


def training(device: Any, on_gpu: bool) -> Outcome:
    import torch

    model = make_gpt2(on_gpu).to(device, torch.bfloat16)
    batch = torch.randint(0, 2048, (8, 512) if on_gpu else (2, 32)).to(device)
    return train(model, lambda: model(batch, labels=batch).loss)


def cnn(device: Any, on_gpu: bool) -> Outcome:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> Any:
        return nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1), nn.GroupNorm(4, outputs), nn.SiLU()),
        )

    torch.manual_seed(0)
    width, size = (64, 128) if on_gpu else (8, 32)
    model: Any = nn.Sequential(
        *(block(3, width), nn.MaxPool2d(2), block(width, 2 * width), block(2 * width, 4 * width)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10)),
    )
    model.to(device, memory_format=torch.channels_last)
    images = torch.randn(32, 3, size, size).to(device, memory_format=torch.channels_last)
    labels = torch.randint(0, 10, (32,)).to(device)
    with torch.no_grad():
        evaluated = model.eval()(images).cpu()
    results, seconds = train(model, lambda: nn.functional.cross_entropy(model(images), labels))
    return results | {"logits": evaluated}, seconds


def replayed(device: Any, step: Callable[[], Any]) -> Callable[[], Any]:
    """It runs the step once. On a server it then captures it, and elsewhere it stays eager."""
    import torch

    step()
    if torch.device(device).type != "remote":
        return step
    with vars(torch)["remote"].graph() as graph:
        result = step()
    return lambda: graph.replay() or result


def graph_step(device: Any, on_gpu: bool) -> Outcome:
    """A whole training step as a graph, beside native PyTorch's eager one."""
    import torch

    model = make_gpt2(on_gpu).to(device).train()
    batch = torch.randint(0, 2048, (2, 32)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, capturable=device != "cpu")

    def eager_step() -> Any:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = replayed(device, eager_step)

    def four_steps() -> Any:
        return torch.stack([step().clone() for _ in range(4)]).cpu()

    return {"losses": four_steps()}, median_seconds(four_steps) / 4


def graph_token(device: Any, on_gpu: bool) -> Outcome:
    """Decoding as a graph that feeds itself, beside native PyTorch's eager loop."""
    import torch
    import transformers

    tokens = 32
    model = make_gpt2(on_gpu).to(device).eval().requires_grad_(False)
    cache: Any = transformers.StaticCache(model.config, tokens)
    places = torch.arange(tokens, device=device)
    position, token = torch.zeros(2, 1, 1, dtype=torch.long, device=device)

    def eager_step() -> Any:
        mask = (places <= position)[None, None]
        logits = model(token, attention_mask=mask, position_ids=position, past_key_values=cache)[0]
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    step = replayed(device, eager_step)

    def decode() -> Any:
        cache.reset()
        position.zero_()
        token.fill_(1)
        return torch.stack([step()[..., :64].clone() for _ in range(tokens)]).cpu()

    return {"logits": decode()}, median_seconds(decode) / tokens


def kernels(device: Any, on_gpu: bool) -> Outcome:
    """The ops that have other outputs on a GPU, or that need a library which is opened late."""
    import torch
    from torch import nn
    from torch.nn import functional
    from torch.utils._pytree import tree_leaves

    torch.manual_seed(0)
    half = torch.bfloat16
    rows = torch.randn(6, 16)
    bags = (torch.tensor([1, 2, 4, 5, 4, 3]), torch.tensor([0, 2, 2]))
    images = torch.randn(4, 8, 5, 5)
    cases: dict[str, tuple[Any, ...]] = {
        "lstm": (nn.LSTM(16, 8, 2, bidirectional=True), torch.randn(20, 3, 16)),
        "gru": (nn.GRU(16, 8, batch_first=True), torch.randn(3, 20, 16)),
        "lstm cell": (nn.LSTMCell(16, 8), rows),
        "gru cell": (nn.GRUCell(16, 8), rows),
        "rms norm": (nn.RMSNorm(16, dtype=half), rows.to(half)),
        "layer norm": (nn.LayerNorm(16, dtype=half), rows.to(half)),
        "batch norm": (nn.BatchNorm2d(8), images.to(half)),
        "frozen batch norm": (nn.BatchNorm2d(8).eval(), images),
        "instance norm": (nn.InstanceNorm2d(8, affine=True), images),
        "group norm": (nn.GroupNorm(2, 8, dtype=half), images.to(half)),
        "logsigmoid": (functional.logsigmoid, rows),
        **{f"{mode} bag": (nn.EmbeddingBag(6, 4, mode=mode), *bags) for mode in ("sum", "max")},
        "attention": (
            lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
            torch.randn(2, 4, 128, 64, dtype=half),
        ),
        "compiled at run time": (lambda x: x.sigmoid().erfinv().lgamma().prod(1), rows),
        "linear algebra": (lambda x: torch.linalg.cholesky(x @ x.T), rows),
        "fft": (lambda x: torch.fft.rfft(x).abs(), rows),
    }
    results = {}
    for name, (function, *inputs) in cases.items():
        print(name, flush=True)
        inputs = [each.to(device, copy=True) for each in inputs]
        leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()]
        leaves += function.to(device).parameters() if isinstance(function, nn.Module) else []
        outputs = tree_leaves(function(*inputs))
        grads = torch.autograd.grad(sum(each.float().sin().sum() for each in outputs), leaves)
        results[name] = [each.detach().cpu() for each in (*outputs, *grads)]
    return results, 0


# With each, how far its two runs may be apart.
WORKLOADS: dict[Callable[[Any, bool], Outcome], float] = {
    generation: 1e-3,
    training: 3e-2,
    cnn: 2e-2,
    graph_step: 1e-2,
    graph_token: 1e-3,
    kernels: 3e-2,
}
