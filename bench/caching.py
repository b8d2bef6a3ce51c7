"""One run of a script that moves the demo's model to a server, and trains it for a step."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

import teletensor

MODEL = "distilbert/distilgpt2"


def weights_file() -> Path:
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(MODEL, "model.safetensors"))


def can_run() -> bool:
    try:
        return weights_file().exists()
    except (ImportError, OSError):
        return False


def run(link: str) -> dict[str, float]:
    output = subprocess.run([sys.executable, __file__, link], check=True, capture_output=True)
    return dict(json.loads(output.stdout))


def seconds_for_demo(link: str) -> float:
    """Over all of its phases. Importing and loading from the disk are left out."""
    demo = Path(__file__).parents[1] / "examples/demo.py"
    variables = os.environ | {"TELETENSOR_SERVER": link}
    output = subprocess.run(
        [sys.executable, demo], env=variables, check=True, capture_output=True, text=True
    )
    table = output.stdout.partition("What crossed the wire")[2]
    return sum(float(seconds) for seconds in re.findall(r" (\d+\.\d\d) ", table))


def main() -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    for parameter in model.parameters():
        parameter.sum()  # Reads the file in, so that the disk is not what is timed.
    start = time.perf_counter()
    device = teletensor.connect(sys.argv[1])
    model.to(device)
    torch.accelerator.synchronize(device)
    figures = {"ready": time.perf_counter() - start, "sent": teletensor.stats(device).bytes_sent}
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(32, device=device).unsqueeze(0)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    figures["loss"] = model(tokens, labels=tokens).loss.item()
    figures["trained"] = time.perf_counter() - start
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
