"""Ranks that time all-reduces, on their servers or with Gloo: `ranks.py RANK COUNT STORE LINK`.

Each line of input names a backend and a size in bytes. A rank answers with the seconds of each
call, from its start until the rank knows that the result is complete.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import teletensor


class Group(contextlib.ExitStack):
    """That many servers, each with a rank."""

    def __init__(self, count: int, devices: str) -> None:
        super().__init__()
        store = f"{self.enter_context(tempfile.TemporaryDirectory())}/store"
        self._ranks: list[subprocess.Popen[str]] = []
        for rank in range(count):
            link = self.enter_context(teletensor.local_server(devices, threads=1)).link
            command = [sys.executable, __file__, str(rank), str(count), store, link]
            pipe = subprocess.PIPE
            self._ranks.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        for process in self._ranks:
            self.callback(process.wait)
        for process in self._ranks:
            assert process.stdin is not None
            self.callback(process.stdin.close)

    def seconds(self, backend: str, size: int) -> float:
        """The median, over the calls, of the slowest rank's time."""
        for process in self._ranks:
            print(backend, size, file=process.stdin, flush=True)
        lines = [process.stdout.readline() if process.stdout else "" for process in self._ranks]
        by_rank = [json.loads(line or sys.exit("bench: a rank crashed")) for line in lines]
        return float(statistics.median(map(max, zip(*by_rank, strict=True))))


def main() -> None:
    rank, count = map(int, sys.argv[1:3])
    torch.set_num_threads(1)
    remote = teletensor.connect(sys.argv[4])
    dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=count)
    groups = {"gloo": None, "teletensor": dist.new_group(backend="teletensor")}
    for line in sys.stdin:
        backend, size = line.split()
        device = remote if backend == "teletensor" else torch.device("cpu")
        own = torch.arange(int(size) // 4, device=device).remainder_(251).float()
        tensor = torch.empty_like(own)
        seconds = []
        for _ in range(5 if int(size) > 1 << 20 else 50):
            torch.add(own, rank, out=tensor)
            if device == remote:
                teletensor.remote.synchronize(remote)
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(tensor, group=groups[backend])
            if device == remote:
                teletensor.remote.synchronize(remote)
            seconds.append(time.perf_counter() - start)
            dist.barrier()  # Or one rank's next preparation would slow another's call.
        assert torch.equal(tensor, own * count + sum(range(count)))
        print(json.dumps(seconds), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
