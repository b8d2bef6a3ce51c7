"""What pip gives a user."""

import re
import zipfile

import pytest

import readme

pytestmark = pytest.mark.timeout(600, func_only=True)


@pytest.fixture(params=["from_wheel", "from_git"])
def place(request):
    return request.getfixturevalue(request.param)


def test_it_runs_the_readmes_example_against_its_own_server(place):
    output = readme.serve_and_train(place.variables, place.enter, place.enter)
    assert "round_trips=1" in output
    source = "import teletensor as t; s = t.local_server(); print(t.connect(s.link), t.__file__)"
    assert place.python(source) == f"remote:0 {place.site_packages()}/teletensor/__init__.py"


def test_the_wheel_says_what_it_fits_and_has_types_licences_and_gpu_code(from_wheel):
    (path,) = from_wheel.folder.glob("dist/*.whl")
    assert re.fullmatch(r"teletensor-[\d.]+\+torch2\.13-.*manylinux.*", path.name)
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert "\nRequires-Dist: torch==2.13.*\n" in metadata
    assert {"teletensor/py.typed", "teletensor/_C.pyi"} < set(names)
    assert any("licenses/capnproto/" in name for name in names)
    programs = from_wheel.site_packages() / "teletensor/bin"
    listing = from_wheel.run("ldd", *programs.glob("*.so"))
    assert "libtorch_cuda.so" in listing
    assert "libnccl" in listing
    assert "not found" not in listing


def test_a_triton_kernel_is_refused_by_name(from_wheel):
    (from_wheel.folder / "kernel.py").write_text(
        "import torch, triton, teletensor\n"
        "server = teletensor.local_server()\n"
        "teletensor.use_as_cuda(server.link)\n"
        "@triton.jit\n"
        "def idle(x):\n"
        "    pass\n"
        "idle[(1,)](torch.compile(torch.sin)(torch.ones(1).cuda()))\n"
    )
    last = from_wheel.attempt("python", "kernel.py").stderr.splitlines()[-1]
    assert last.startswith("NotImplementedError: idle is a Triton kernel")


def test_a_client_only_wheel_uses_another_machines_server(from_wheel, client_only):
    laptop = [*from_wheel.enter, "--setenv", "PYTHONPATH", client_only]
    assert "round_trips=1" in readme.serve_and_train(from_wheel.variables, from_wheel.enter, laptop)
    refused = from_wheel.attempt("teletensor", "serve", PYTHONPATH=client_only)
    assert (refused.returncode, "client-only build" in refused.stderr) == (1, True)


@pytest.mark.parametrize("words", [["python", "-c", "import teletensor"], ["teletensor", "serve"]])
def test_beside_the_wrong_torch_it_says_which_to_install(from_git, client_only, words):
    result = from_git.attempt(*words, PYTHONPATH=client_only)
    assert result.returncode == 1
    assert "pip install 'torch==2.13.*'" in result.stderr.splitlines()[-1]
    assert "undefined symbol" not in result.stderr
