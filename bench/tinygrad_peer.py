"""The peer of bench/webgpu.py: tinygrad on Dawn, with the arguments and the dialogue of wgpu.cpp.

Its JIT replays the kernels, so its Python is all but out of the time.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, TinyJit

WORKLOADS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: a @ b,
    "linear": lambda a, b: a @ b.T,
    "softmax": lambda x: x.softmax(),
    "layer_norm": lambda x, weight, bias: x.layernorm() * weight + bias,
    "add": lambda a, b: a + b,
    "gelu": lambda x: x.gelu(),
    "sum": lambda x: x.sum(),
    "sum_rows": lambda x: x.sum(1),
    "sum_columns": lambda x: x.sum(0),
}


def input_of(shape: list[int]) -> Any:
    values = (np.arange(math.prod(shape)) * 37 % 101 - 40) / 50
    return Tensor(values.astype(np.float32).reshape(shape)).realize()


def main() -> None:
    workload, calls, *shapes = sys.argv[1:]
    inputs = [input_of(json.loads(shape)) for shape in shapes]
    compute = TinyJit(lambda *tensors: WORKLOADS[workload](*tensors).contiguous().realize())
    for _ in range(2):
        compute(*inputs)
    print("ready", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(calls)):
            result = compute(*inputs)
        Device.default.synchronize()
        seconds = (time.perf_counter() - start) / int(calls)
        flat = result.numpy().ravel()
        some = flat[:: (flat.size + 6) // 7].tolist()
        print(json.dumps({"seconds": seconds, "result": some}), flush=True)


if __name__ == "__main__":
    main()
