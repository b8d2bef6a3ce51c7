"""All else that names CUDA: its module's functions, and files that record a device."""

import sys
import zipfile
from pathlib import Path

import pytest
import torch

import teletensor
from harness import run_program, run_script


def test_each_public_name_of_torch_cuda_works_or_gives_its_reason():
    with teletensor.local_server(2, memory="64MiB") as server:
        script = Path(__file__).with_name("cuda_names.py")
        assert run_program(sys.executable, script, link=server.link) == "[]"


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch has no TorchScript")
def test_torchscript_files_name_cuda_both_ways(shared_server, tmp_path):
    torch.manual_seed(0)
    torch.jit.trace(layer := torch.nn.Linear(2, 1), torch.ones(2)).save(tmp_path / "cpu.pt")
    script = f"""
        import torch, teletensor
        teletensor.use_as_cuda()
        x = torch.ones(2, device="cuda")
        loaded = torch.jit.load("{tmp_path}/cpu.pt", map_location="cuda")
        torch.jit.save(loaded, "{tmp_path}/cuda.pt")
        function = torch.jit.trace(lambda x: x + torch.ones(2, device="cuda"), x)
        function.save("{tmp_path}/function.pt")
        function = torch.jit.load("{tmp_path}/function.pt")
        again = torch.jit.load("{tmp_path}/cuda.pt")
        print(again.weight.device, again(x).item(), function(x)[0].item())
    """
    where, value, two = run_script(script, shared_server.link).split()
    assert (where, two) == ("remote:0", "2.0")
    torch.testing.assert_close(float(value), layer(torch.ones(2)).item(), rtol=1e-3, atol=1e-3)
    assert torch.jit.load(tmp_path / "cuda.pt", map_location="cpu").weight.equal(layer.weight)
    for name in ("cuda.pt", "function.pt"):
        with zipfile.ZipFile(tmp_path / name) as archive:
            files = [archive.read(each) for each in archive.namelist() if "debug" not in each]
        assert (
            any(b"cuda" in each for each in files),
            any(b"remote" in each for each in files),
        ) == (True, False)


def test_meshes_checkpoints_and_storages_take_cudas_name(shared_server, tmp_path):
    script = f"""
        import torch, torch.distributed as dist, teletensor
        teletensor.use_as_cuda()
        from torch.distributed import checkpoint, device_mesh, fsdp
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

        store = "file://{tmp_path}/store"
        dist.init_process_group("cpu:gloo,cuda:nccl", store, rank=0, world_size=1)
        mesh = device_mesh.init_device_mesh("cuda", (1,))
        layers = [torch.nn.Linear(3, 2).cuda() for _ in range(3)]
        saved, *others = (fsdp.fully_shard(layer, mesh=mesh) for layer in layers)
        checkpoint.save(saved.state_dict(), checkpoint_id="{tmp_path}/0")
        checkpoint.async_save(saved.state_dict(), checkpoint_id="{tmp_path}/1").result()
        for number, other in enumerate(others):
            checkpoint.load(other.state_dict(), checkpoint_id=f"{tmp_path}/{{number}}")
            assert other.weight.full_tensor().equal(saved.weight.full_tensor())

        parallel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
        parallel.register_comm_hook(None, bf16_compress_hook)
        parallel(torch.full((1,), 257.0).cuda()).backward()

        torch.save(torch.ones(2), "{tmp_path}/ones.pt")
        ones = torch.load("{tmp_path}/ones.pt", map_location=lambda storage, _: storage.cuda())
        print(parallel.module.weight.grad.item(), ones)
        dist.destroy_process_group()
    """
    assert run_script(script, shared_server.link) == "256.0 tensor([1., 1.], device='remote:0')"
