"""Programs that know only CUDA. The patches last, so each test has a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import teletensor
from harness import ON_GPU, eventually, metrics, run_program, run_script, status

pytestmark = pytest.mark.usefixtures("known_values")
SCRIPT = Path(__file__).with_name("cuda_script.py")


def run(link, *words, **options):
    return subprocess.run(
        ["teletensor", "run", *map(str, words)],
        env=os.environ | {"TELETENSOR_SERVER": link},
        **{"capture_output": True, "text": True, "timeout": 200} | options,
    )


@pytest.fixture(scope="module")
def expected_losses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    output = run_program("env", "CUDA_VISIBLE_DEVICES=", sys.executable, SCRIPT, "--folder", folder)
    return json.loads(output)["losses"]


@pytest.mark.parametrize("amp", [False, True])
def test_a_cuda_training_script_runs_unedited(server, tmp_path, expected_losses, amp):
    result = run(server.link, "--explain", SCRIPT, "--folder", tmp_path, *["--amp"] * amp)
    assert result.returncode == 0, result.stderr
    output = json.loads(result.stdout)
    assert (output["dtype"], output["on_gpu"]) == (f"torch.float{16 if amp else 32}", True)
    assert output["losses"] == pytest.approx(expected_losses, abs=0.03 if amp or ON_GPU else 1e-4)
    assert "losses.append(loss.item())" in result.stderr
    eventually(lambda: metrics(server).get('ops_total{user="owner"}', 0) > 12 * 20)
    places = set()
    torch.load(tmp_path / "model.pt", map_location=lambda each, place: places.add(place) or each)
    assert places == {"cuda:0"}


def test_each_way_to_name_a_gpu(shared_server):
    script = """
        import safetensors.torch, tempfile, threading, torch, teletensor
        teletensor.connect()
        assert torch.cuda.device_count.__module__ == "torch.cuda"
        assert not torch.ones(1, device="remote").is_cuda
        device = teletensor.use_as_cuda()
        x = torch.ones(2)
        made = [
            x.cuda(), x.cuda(0), x.to("cuda"), x.to(0), x.to(device="cuda:0"),
            x.to(torch.device("cuda"), torch.half), x.new_ones(2, device="cuda"),
            torch.ones_like(x, device=0), torch.tensor([1, 1], device="cuda"),
            torch.cuda.FloatTensor([1, 1]), x.type(torch.cuda.LongTensor),
            x.type("torch.cuda.HalfTensor"), torch.nn.LayerNorm(2, device="cuda").weight,
            torch.nn.LazyBatchNorm1d().cuda()(torch.ones(3, 2).cuda())[0] + 1,
            torch.randint(1, 2, (2,), device="cuda", generator=torch.Generator("cuda")),
            torch.compile(lambda: torch.ones(2, device="cuda"))(),
            torch.compile(lambda x: x.cuda() * x.to("cuda"))(x),
        ]
        with torch.device("cuda"), torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
            made.append(torch.ones(2))
        with tempfile.NamedTemporaryFile() as file:
            safetensors.torch.save_file({"x": made[0]}, file.name)
            made.append(safetensors.torch.load_file(file.name, device="cuda")["x"])
        thread = threading.Thread(target=lambda: made.append(x.cuda()))
        thread.start(), thread.join()
        torch.set_default_device("cuda")
        made += [torch.ones(2), torch.tensor([1, 1])]
        torch.set_default_device(None)
        assert [(each.device, each.tolist()) for each in made] == [(device, [1, 1])] * 22
        assert made[0].cuda() is made[0] and isinstance(made[0], torch.cuda.FloatTensor)
        assert isinstance(torch.default_generator, torch.Generator) and not x.is_cuda
        with torch.cuda.amp.autocast():
            assert torch.is_autocast_enabled() and (made[0] @ made[0][:, None]).dtype == torch.half
        assert torch.cuda.get_device_properties("cuda").major >= 7
        print(torch.cuda.device_count(), teletensor.stats().ops > 10)
        try:
            torch.cuda._lazy_init()
        except NotImplementedError as error:
            print(error)
    """
    output = run_script(script, shared_server.link)
    assert output.startswith("1 True\n")
    assert "CUDA extensions" in output


def test_spawned_ranks_that_ask_for_nccl_train_together(tmp_path):
    (script := tmp_path / "ddp.py").write_text(
        textwrap.dedent("""
            import sys, torch, torch.distributed as dist

            @getattr(torch.jit, "script", lambda function: function)  # 2.16 has none.
            def inputs(value: float, like):
                return torch.full((1, 1), value, device=like.device)

            def train(rank):
                dist.init_process_group("nccl", f"file://{sys.argv[1]}", world_size=2, rank=rank)
                torch.cuda.set_device(rank)
                model = torch.nn.Linear(1, 1).cuda()
                parallel = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
                parallel(inputs(rank + 1.0, model.weight)).backward()
                sys.stdout.write(f"{model.weight.device} {model.weight.grad.item()}\\n")
                dist.destroy_process_group()

            if __name__ == "__main__":
                torch.multiprocessing.spawn(train, nprocs=torch.cuda.device_count())
        """)
    )
    with teletensor.local_server(2) as server:
        result = run(server.link, script, tmp_path / "store")
    assert sorted(result.stdout.splitlines()) == ["remote:0 1.5", "remote:1 1.5"], result.stderr


def test_run_treats_a_program_as_python_does(shared_server, tmp_path):
    (tmp_path / "helper.py").write_text("import sys; print(__name__, sys.argv[1:])")
    script = tmp_path / "my script.py"
    script.write_bytes(b"\xef\xbb\xbfimport helper\r\nraise KeyError(__name__)\r\n")
    result = run(shared_server.link, script, "--explain", "-h", "--", "a b")
    assert (result.returncode, result.stdout) == (1, "helper ['--explain', '-h', '--', 'a b']\n")
    assert result.stderr.splitlines()[1] == f'  File "{script}", line 2, in <module>'
    assert result.stderr.endswith("KeyError: '__main__'\n")
    assert run(shared_server.link, "-m", "helper", "x", cwd=tmp_path).stdout == "__main__ ['x']\n"
    assert "no file or command 'absent.py'" in run(shared_server.link, "absent.py").stderr
    assert run("teletensor://", script).stderr.startswith("teletensor: malformed link")


ON_THE_SERVER = "import torch; print(torch.ones(2).cuda().sum().device)"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.sh", f'python -c "{ON_THE_SERVER}"'),
        ("job", f'#!/usr/bin/env sh\npython -c "import teletensor; {ON_THE_SERVER}"'),
        (
            "job.py",
            f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ON_THE_SERVER!r}])",
        ),
    ],
)
def test_run_covers_each_python_that_a_script_starts(server, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    result = run(server.link, name, cwd=tmp_path)
    assert (result.stdout, result.returncode) == ("remote:0\n", 0), result.stderr
    eventually(lambda: not status(server.state)["sessions"])


def test_run_takes_a_command_and_leaves_other_pythons_as_they_were(
    shared_server, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.own = 'kept'")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    source = "import sys; print(sys.own, 'torch' in sys.modules); sys.exit(3)"
    result = run(shared_server.link, "python", "-c", source)
    assert (result.stdout, result.returncode) == ("kept False\n", 3)
    assert "no file or command 'absent'" in run(shared_server.link, "absent").stderr


def test_accelerate_launch_trains_on_the_server(shared_server, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import accelerate, torch\n"
        "print(accelerate.Accelerator().prepare(torch.nn.Linear(1, 1)).weight.device)"
    )
    result = run(shared_server.link, "accelerate", "launch", script)
    assert result.stdout == "remote:0\n", result.stderr


def test_the_store_takes_cudas_names(shared_server):
    script = """
        import torch, teletensor
        teletensor.use_as_cuda()
        teletensor.save(torch.arange(4), "as-cuda", "cuda")
        batch = teletensor.DataLoader("as-cuda", device=torch.device("cuda")).take([3])
        print(teletensor.load("as-cuda", "cuda:0").is_cuda, batch.tolist())
    """
    assert run_script(script, shared_server.link) == "True [3]"
