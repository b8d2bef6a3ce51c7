"""One run of `from_pretrained` onto a server, which prints the memory that it took on the client.

Pages of the mapped checkpoint are left out, since the kernel drops those as it needs to.
"""

import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import torch

import teletensor

MODEL = "openai-community/gpt2"


def anonymous_bytes() -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def run(link: str, dtype: str) -> dict[str, float]:
    command = [sys.executable, __file__, link, dtype]
    return dict(json.loads(subprocess.run(command, check=True, capture_output=True).stdout))


def main() -> None:
    import transformers

    device, dtype = teletensor.connect(sys.argv[1]), getattr(torch, sys.argv[2])
    load = transformers.GPT2LMHeadModel.from_pretrained
    torch.ones(1, device=device).sum().item()
    samples, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    model = load(MODEL, device_map=device, dtype=dtype)
    torch.accelerator.synchronize(device)
    done.set()
    for ours, theirs in zip(model.parameters(), load(MODEL).parameters(), strict=True):
        if ours.device != device or not ours.cpu().equal(theirs.to(dtype)):
            sys.exit("a weight is wrong")
    largest = max(4 * parameter.numel() for parameter in model.parameters())
    print(json.dumps({"extra": max(samples) - samples[0], "largest": largest}))


if __name__ == "__main__":
    main()
