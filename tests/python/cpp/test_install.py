"""What `meson install` gives a C++ user, away from the checkout."""

import os
import re
import shutil
import sys
import types
from pathlib import Path

import psutil
import pytest

import teletensor
from harness import BUILD, ROOT, command, run_program, serving, status

CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(app CXX)
find_package(teletensor 0.1 REQUIRED)
add_executable(app main.cpp)
target_link_libraries(app teletensor::teletensor)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    run_program("meson", "install", "-C", BUILD, "--no-rebuild", "--quiet", "--destdir", root)
    library = next(root.rglob("libteletensor.so"))
    program = next(root.rglob("bin/teletensor"))
    return types.SimpleNamespace(library=library, program=program, prefix=program.parents[1])


@pytest.fixture
def project(tmp_path):
    """A folder with the guide's first program."""
    guide = (ROOT / "docs/cpp.md").read_text()
    (tmp_path / "main.cpp").write_text(re.search(r"```cpp\n(.*?)```", guide, re.DOTALL)[1])
    return tmp_path


def build_with_pkg_config(installed, package, source, output, *options):
    libraries = installed.library.parent
    prefix = f"--define-variable=prefix={installed.prefix}"
    flags = run_program(
        "pkg-config", prefix, "--cflags", "--libs", libraries / f"pkgconfig/{package}.pc"
    )
    flags += f" {os.environ.get('LDFLAGS', '')} -Wl,-rpath,{libraries}"
    run_program(
        "g++", "-std=c++20", "-Wall", "-Werror", *options, source, *flags.split(), "-o", output
    )


def test_a_program_builds_with_pkg_config_and_its_server_needs_no_pytorch(installed, project):
    build_with_pkg_config(
        installed, "teletensor", project / "main.cpp", project / "app", "-Wextra", "-Wshadow"
    )
    plain = Path(shutil.copytree(installed.prefix, project / "plain", symlinks=True))
    next(plain.rglob("libteletensor-libtorch.so")).unlink()
    with serving(
        project / "state", "--listen=127.0.0.1:0", program=plain / "bin/teletensor"
    ) as server:
        link = server.stdout.readline().strip()
        assert "[2, 4, 6]" in run_program(project / "app", link=link)
        with pytest.raises(teletensor.ConnectError, match="it has no PyTorch"):
            teletensor.connect(link)
        # The refused session's worker is still waiting for a client.
        worker = psutil.Process(status(project / "state")["sessions"][-1]["pid"])
        loaded = [Path(part.path).name for part in worker.memory_maps()]
        assert not [name for name in loaded if "torch" in name]


def test_a_plugin_that_is_built_outside_the_tree_is_served(installed, project, monkeypatch):
    (plugins := project / "plugins").mkdir()
    source = shutil.copy(Path(__file__).with_name("outside_plugin.cpp"), project)
    plugin = plugins / "libteletensor-outside.so"
    build_with_pkg_config(
        installed, "teletensor-plugin", source, plugin, "-shared", "-fPIC", "-Wl,--no-undefined"
    )
    build_with_pkg_config(installed, "teletensor", project / "main.cpp", project / "app")
    (project / "driver").write_text("it is well")
    monkeypatch.setenv("OUTSIDE_DRIVER_FILE", str(project / "driver"))

    def doctor(devices):
        result = command("doctor", "--devices", devices, "--state", project / "state")
        return result.stdout + result.stderr

    assert "TELETENSOR_PLUGIN_PATH" in doctor("outside:0")
    monkeypatch.setenv("TELETENSOR_PLUGIN_PATH", str(plugins))
    findings = doctor("outside:0")
    assert "outside:0 is an outside card, with 1.0 GiB" in findings
    assert "ok      its driver: it is well" in findings
    assert "ok      C++ clients on outside:0: an op runs" in findings
    assert "there is no device 1" in doctor("outside:1")
    with teletensor.local_server("outside:0") as server:
        assert "[2, 4, 6]" in run_program(project / "app", link=server.link)
        with pytest.raises(teletensor.ConnectError, match="PyTorch has no kernels for outside"):
            teletensor.connect(server.link)
    shutil.copy(BUILD / "tests/libslow-lookup.so", plugins / "libteletensor-stale.so")
    assert "is not a plugin of version 4; build it again" in doctor("stale:0")


@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake")
def test_a_program_builds_with_cmake(installed, project, shared_server):
    (project / "CMakeLists.txt").write_text(CMAKE_PROJECT)
    run_program(
        "cmake",
        "-GNinja",
        "-S",
        project,
        "-B",
        project / "out",
        f"-DCMAKE_PREFIX_PATH={installed.prefix}",
    )
    run_program("cmake", "--build", project / "out")
    assert "[2, 4, 6]" in run_program(project / "out/app", link=shared_server.link)


def tool(name):
    return shutil.which(name) or next(Path(sys.prefix, "bin").glob(f"*-{name}"))


def test_the_library_is_thin(installed, tmp_path):
    run_program(tool("strip"), "-o", tmp_path / "stripped", installed.library)
    assert (tmp_path / "stripped").stat().st_size < 10 << 20
    loaded = re.findall(r"^\s*(\S+)", run_program("ldd", installed.library), re.MULTILINE)
    assert any("capnp" in name for name in loaded)
    assert not [name for name in loaded if re.search("cuda|nccl|dnnl|hwy|omp|torch|c10|mkl", name)]


def test_the_library_exports_only_its_own_names(installed):
    listing = run_program(
        tool("nm"), "--dynamic", "--defined-only", "--demangle", installed.library
    )
    names = [line.split(maxsplit=2)[2] for line in listing.splitlines()]
    assert "teletensor::Device::host()" in names
    own = re.compile(
        r"((typeinfo|typeinfo name|vtable) for )?teletensor::(?!net|wire|client|ops|host)"
    )
    assert not [name for name in names if not own.match(name)]


def test_the_headers_need_only_each_other_and_the_standard_library(installed):
    headers = list((installed.prefix / "include/teletensor").iterdir())
    included = {
        name
        for header in headers
        for name in re.findall(r'^#include [<"](.*)[>"]', header.read_text(), re.MULTILINE)
    }
    assert {name for name in included if "." in name} < {
        f"teletensor/{header.name}" for header in headers
    }
