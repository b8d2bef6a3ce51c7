"""What users are told of a server on WebGPU. The C++ tests have its arithmetic."""

import pytest

import teletensor
from harness import BUILD
from test_doctor import expect_refusal, run

PLUGIN = BUILD / "shared/backends/wgpu/libteletensor-wgpu.so"
pytestmark = pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no WebGPU")


def test_doctor_runs_an_op_in_the_sandbox_and_names_a_software_adapter(tmp_path):
    code, output = run(tmp_path, "doctor", "--devices=wgpu:0")
    assert code == 0, output
    assert "seccomp" in output
    assert "C++ clients on wgpu:0: an op runs" in output
    assert ("llvmpipe" in output) == ("a software adapter" in output)


def test_it_is_served_only_when_it_is_named(tmp_path):
    assert "wgpu" not in run(tmp_path, "serve")[1]
    assert "serving wgpu:0" in run(tmp_path, "serve", "--devices=WGPU:all")[1]


def test_a_missing_adapter_is_refused_with_the_remedy(tmp_path, monkeypatch):
    expect_refusal(tmp_path, "wgpu:7", "there is no wgpu:7.*lower number")
    monkeypatch.setenv("TELETENSOR_WGPU_FEATURES", "few")
    expect_refusal(tmp_path, "wgpu:0", "TELETENSOR_WGPU_FEATURES is 'few'; set it to on or off")
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    expect_refusal(tmp_path, "wgpu:0", "finds no adapter; install your GPU's Vulkan driver")


def test_a_pytorch_client_is_told_why_it_cant_work():
    with (
        teletensor.local_server("wgpu:0") as server,
        pytest.raises(RuntimeError, match="PyTorch has no kernels for wgpu devices"),
    ):
        teletensor.connect(server.link)
