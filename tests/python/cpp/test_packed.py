"""The C++ library's NF4 and AWQ, on layers that bitsandbytes and AutoAWQ have packed."""

import os
import sys

import pytest
import torch

from harness import BUILD, run_program

safetensors = pytest.importorskip("safetensors.torch")
packers = pytest.importorskip("packers")


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    references = os.environ.get("TELETENSOR_TEST_REFERENCES")
    if not references:
        pytest.skip("./dev test installs the formats' own libraries")
    folder = tmp_path_factory.mktemp("layers")
    run_program("env", f"PYTHONPATH={references}", sys.executable, packers.__file__, folder)
    return folder


@pytest.mark.parametrize("where", ["host", "native", "libtorch"])
@pytest.mark.parametrize("name", [*packers.NF4, *packers.AWQ])
def test_a_layer_agrees_with_its_own_library(layers, name, where, shared_server, tmp_path):
    probe = BUILD / "tests/experts-probe"
    run_program(probe, "packed", layers / name, tmp_path / "out", where, link=shared_server.link)
    theirs, ours = safetensors.load_file(layers / name), safetensors.load_file(tmp_path / "out")
    values = theirs["values"]
    assert ours["weight"].dtype == values.dtype
    assert torch.equal(ours["weight"], values)

    # A product with float32 rows doesn't round the weights to their own dtype first.
    rounding = max(torch.finfo(values.dtype).eps, 1e-6)
    product = theirs["x"] @ values.float().T
    gradient = values.float().sum(0).expand_as(theirs["x"])
    for key, expected in {"all": product, "one": product[0], "gradient": gradient}.items():
        error = rounding * expected.abs().max().item()
        torch.testing.assert_close(ours[key], expected, rtol=0, atol=error)

    if "floats" in theirs:
        assert torch.equal(ours["codes"], theirs["layer.weight"].flatten().view(torch.uint8))
        if "layer.weight.nested_absmax" not in theirs:
            assert torch.equal(ours["absmax"], theirs["layer.weight.absmax"])
