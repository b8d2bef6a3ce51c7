"""The LibTorch backend on a GPU. Only the GPU check runs these."""

import pytest
import torch

import teletensor
from harness import ON_GPU

pytestmark = pytest.mark.skipif(not ON_GPU, reason="there is no GPU")


def test_tf32_follows_the_programs_setting(device):
    x = torch.full((256, 256), 1 + 2**-15).to(device)  # TF32 keeps 10 bits of a fraction.
    identity = torch.eye(256).to(device)
    assert (x @ identity)[0, 0].item() == 1 + 2**-15
    torch.set_float32_matmul_precision("high")
    try:
        has_tf32 = torch.cuda.get_device_capability() >= (8, 0)
        assert (x @ identity)[0, 0].item() == (1 if has_tf32 else 1 + 2**-15)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_attention_is_fused_within_a_memory_limit(dtype):
    # The scores alone would take 2 GiB.
    with teletensor.local_server("cuda:0", memory="256MiB") as server:
        device = teletensor.connect(server.link)
        x = torch.ones(1, 1, 1 << 15, 64, dtype=dtype, device=device, requires_grad=True)
        y = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        y.float().mean().backward()
        torch.testing.assert_close(y.detach().cpu(), x.detach().cpu())
        assert x.grad.isfinite().all()
        with pytest.raises(torch.OutOfMemoryError):
            x[0, 0, :, :1].expand(-1, 3 << 10).sort()[0].cpu()
