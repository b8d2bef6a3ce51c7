"""What pip gives a user."""

import re
import shutil
import zipfile

import pytest

import readme
from places import OLDER_TORCH, Place, make_python
from wheel_inputs import PYTHONS, TORCHES

pytestmark = pytest.mark.timeout(600, func_only=True)


@pytest.fixture(params=["from_wheel", "from_git"])
def place(request):
    return request.getfixturevalue(request.param)


def test_it_runs_the_readmes_example_against_its_own_server(place):
    output = readme.serve_and_train(place.variables, place.enter, place.enter)
    assert "round_trips=1" in output
    source = "import teletensor as t; s = t.local_server(); print(t.connect(s.link), t.__file__)"
    assert place.python(source) == f"remote:0 {place.site_packages()}/teletensor/__init__.py"


@pytest.mark.parametrize("torch", TORCHES)
@pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-2]])
def test_one_wheel_runs_the_readmes_example_beside_the_users_torch(wheel, python, torch, tmp_path):
    place = Place(tmp_path, python=make_python(tmp_path, python))
    place.run("pip", "install", "--no-compile", f"torch=={torch}.*")
    place.run("pip", "install", wheel)
    assert "round_trips=1" in readme.serve_and_train(place.variables, place.enter, place.enter)
    versions = place.python("import sys, torch; print(sys.version[:4], torch.__version__[:4])")
    assert versions == f"{python} {torch}"
    shutil.rmtree(tmp_path / "venv")  # It takes 5 GB.


def test_the_wheel_says_what_it_fits_and_has_types_licences_and_each_backend(from_wheel, wheel):
    tags = ".".join(f"cp{python.replace('.', '')}" for python in PYTHONS)
    assert re.fullmatch(rf"teletensor-[\d.]+-{tags}-none-manylinux.*", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert "\nRequires-Dist: torch\n" in metadata
    assert sum("/_C.cpython" in name for name in names) == len(PYTHONS) * len(TORCHES)
    assert {"teletensor/py.typed", "teletensor/_C.pyi"} < set(names)
    assert any("licenses/capnproto/" in name for name in names)
    package = from_wheel.site_packages() / "teletensor"
    newest = package / f"torch{TORCHES[-1].replace('.', '_')}"
    listing = from_wheel.run("ldd", *package.glob("bin/*.so"), *newest.glob("lib*.so"))
    assert [
        name for name in ("libtorch_cuda.so", "libnccl", "libdnnl") if name not in listing
    ] == []
    assert "not found" not in listing
    findings = from_wheel.run("teletensor", "doctor")
    assert "the cpu backend: it has oneDNN" in findings
    assert "warning" not in findings


def test_its_server_compiles_with_the_torch_that_is_installed(from_wheel):
    source = """
import warnings, torch, teletensor
warnings.filterwarnings("error", ".*no speed")
device = teletensor.connect(teletensor.local_server(hub="https://hub.example").link)
print(torch.compile(lambda x: (x * 2 + 1).sum())(torch.ones(3, device=device)).item())
"""
    assert from_wheel.python(source) == "9.0"


def test_its_server_loads_pypis_torchvision(from_wheel):
    from_wheel.run("pip", "install", "torchvision")
    source = """
import torch, torchvision, teletensor
device = teletensor.connect(teletensor.local_server().link)
boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]], device=device)
print(torchvision.ops.nms(boxes, boxes[:, 3], 0.5).tolist())
"""
    assert from_wheel.python(source) == "[2, 1]"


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
    assert next(client_only.glob("*.dist-info")).name.startswith("teletensor_client-")
    assert not [
        path for path in client_only.rglob("*") if "cuda" in path.name and ".so" in path.name
    ]
    laptop = [*from_wheel.enter, "--setenv", "PYTHONPATH", client_only]
    assert "round_trips=1" in readme.serve_and_train(from_wheel.variables, from_wheel.enter, laptop)
    refused = from_wheel.attempt("teletensor", "serve", PYTHONPATH=client_only)
    assert (refused.returncode, "client-only build" in refused.stderr) == (1, True)


@pytest.fixture(scope="module")
def beside_older_torch(wheel, tmp_path_factory):
    place = Place(tmp_path_factory.mktemp("older"))
    place.run("pip", "install", "--no-compile", f"torch=={OLDER_TORCH}.*")
    place.run("pip", "install", wheel)
    return place


@pytest.mark.parametrize("words", [["python", "-c", "import teletensor"], ["teletensor", "serve"]])
def test_beside_the_wrong_torch_it_says_which_it_fits(beside_older_torch, words):
    result = beside_older_torch.attempt(*words)
    assert result.returncode == 1
    fitting = f"{TORCHES[0]}, {TORCHES[1]} and {TORCHES[2]}"
    assert (
        f"fits torch {fitting}, but this is torch {OLDER_TORCH}" in result.stderr.splitlines()[-1]
    )
    assert "undefined symbol" not in result.stderr
