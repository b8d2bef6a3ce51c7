"""`packers.py FOLDER` writes packed layers, as bitsandbytes and AutoAWQ make them.

Each file has the checkpoint's tensors under "layer", and what its library unpacks as "values".
"""

import importlib.util
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

# Shape, dtype, and then the block size, double quantization and the storage's dtype.
NF4 = {
    "nf4": ((96, 256), torch.float32, 64, False, torch.uint8),
    "nf4_half_with_a_part_block": ((7, 50), torch.float16, 64, False, torch.uint8),
    "nf4_nested": ((320, 128), torch.bfloat16, 128, True, torch.uint8),
    "nf4_stored_as_bfloat16": ((64, 64), torch.bfloat16, 64, False, torch.bfloat16),
}
# Shape and group size.
AWQ = {"awq": ((224, 256), 128), "awq_small_groups": ((64, 96), 32)}


def nf4(shape, dtype, block, nested, storage):
    import bitsandbytes

    floats = torch.randn(shape).to(dtype)
    layer = bitsandbytes.nn.Linear4bit(*shape[::-1], bias=False, quant_storage=storage)
    layer.weight = bitsandbytes.nn.Params4bit(
        floats.clone(),
        requires_grad=False,
        blocksize=block,
        compress_statistics=nested,
        quant_type="nf4",
        quant_storage=storage,
    )
    layer = layer.to("cpu")
    values = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return layer.state_dict(prefix="layer.") | {"values": values, "floats": floats}


def awq(shape, group):
    # These packages' own start-up imports every model that they support, and needs a GPU's tools.
    for name in ("awq", "awq.modules.linear"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    outputs, inputs = shape
    scales = (torch.rand(inputs // group, outputs) / 50 + 0.01).half()
    zeros = torch.randint(16, scales.shape)
    steps = torch.randint(16, (inputs, outputs)) - zeros.repeat_interleave(group, 0)
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = (steps * scales.float().repeat_interleave(group, 0)).T
    layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales, zeros=zeros).cpu()
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group).T
    assert torch.equal(values, linear.weight.half())
    return layer.state_dict(prefix="layer.") | {"values": values}


def main():
    torch.manual_seed(0)
    layers = {name: nf4(*case) for name, case in NF4.items()}
    layers |= {name: awq(*case) for name, case in AWQ.items()}
    for name, tensors in layers.items():
        tensors["x"] = torch.randn(12, tensors["values"].shape[1])
        plain = {key: value.contiguous().clone() for key, value in tensors.items()}
        save_file(plain, Path(sys.argv[1], name))


if __name__ == "__main__":
    main()
