"""`item` and `transfer` on torch.distributed.rpc: `rpc_peer.py WORKLOAD SIZE PORT`.

It speaks as trials.py does. TensorPipe is held to TCP, as between two machines, and is unencrypted.
Only built-in ops and references cross, which is its quickest way.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import rpc


def timed(action: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    start = time.perf_counter()
    result = action()
    return {"seconds": time.perf_counter() - start}, result


def item(reads: int) -> dict[str, Any]:
    value = rpc.remote("server", torch.clone, (torch.ones(()),))
    time_taken, total = timed(lambda: sum(value.to_here().item() for _ in range(reads)))
    return {"all": time_taken, "result": [total], "expected": [reads]}


def transfer(size_bytes: int) -> dict[str, Any]:
    source = torch.arange(size_bytes // 8)
    upload, _ = timed(lambda: rpc.rpc_sync("server", torch.numel, (source,)))
    remote = rpc.remote("server", torch.detach, (source,))
    remote.rpc_sync().numel()
    download, back = timed(remote.to_here)
    same = torch.equal(source, back)
    return {"upload": upload, "download": download, "result": [same], "expected": [True]}


def join(name: str, rank: int, port: str) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "You are using a Backend")  # Of its own use of Gloo.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def main() -> None:
    workload, size, port = sys.argv[1:]
    if workload == "serve":
        join("server", 1, port)
        rpc.shutdown()  # It waits for the client's.
        return
    with subprocess.Popen([sys.executable, __file__, "serve", size, port]):
        join("client", 0, port)
        print("ready", flush=True)
        for _ in sys.stdin:
            figures = {"item": item, "transfer": transfer}[workload](int(size))
            print(json.dumps(figures), flush=True)
        rpc.shutdown()


if __name__ == "__main__":
    main()
