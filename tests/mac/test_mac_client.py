"""The client, cross-compiled for arm64 macOS. Nothing that is built here can be run here."""

import atexit
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import wheel_inputs
from cross_build import BUILD, TOOLS, build_for

pytestmark = pytest.mark.timeout(3600)
sys.path.append(str(TOOLS))

import lief  # noqa: E402

# The build has had only the headers of these, of Cap'n Proto and of Python.
C_LIBRARIES = ("uv", "ssl", "crypto", "zstd")


@pytest.fixture(scope="module")
def torch_folder():
    return build_for(wheel_inputs.TORCHES[-1])


@functools.cache
def parsed(path):
    """It must outlive every part of it."""
    return lief.MachO.parse(str(path))


atexit.register(parsed.cache_clear)


def read(path):
    return parsed(path).at(0)


def left_to_the_loader(path):
    """The symbols that the linker has found in no library, macOS's own included."""
    bindings = read(path).bindings
    return {each.symbol.name[1:] for each in bindings if each.library_ordinal == -2}


def demangled(names):
    tool = next(iter(sorted(Path(sys.prefix, "bin").glob("*c++filt"))))
    text = subprocess.check_output([tool], input="\n".join(names), text=True)
    return dict(zip(names, text.splitlines(), strict=True))


def extension():
    (path,) = BUILD.glob("client/python/teletensor/_C.*.so")
    return path


def test_pytorchs_mac_wheel_has_each_symbol_that_the_extension_needs(torch_folder):
    exported = set()
    for path in torch_folder.glob("lib/*.dylib"):
        exported |= {each.name for each in read(path).exported_symbols}
    binary = read(extension())
    own = {each.name for each in binary.symbols if each.value != 0}
    needed = demangled(
        sorted({each.symbol.name[1:] for each in binary.bindings if each.symbol.name not in own})
    )
    of_torch = {
        name: text
        for name, text in needed.items()
        if re.match(r"(\w+ for )?(at|c10|c10d|caffe2|torch|pybind11)::|THP", text)
    }
    assert len(of_torch) > 300
    assert [text for name, text in of_torch.items() if f"_{name}" not in exported] == []


def test_all_else_is_macoss_own_or_a_portable_librarys(torch_folder):
    portable = set()
    for name in C_LIBRARIES:
        library = lief.ELF.parse(f"{sys.prefix}/lib/lib{name}.so")
        portable |= {each.name for each in library.exported_symbols}
    programs = [BUILD / "command/client_only/teletensor", BUILD / "client/cpp/libteletensor.dylib"]
    for path in (extension(), *programs):
        header = read(path).header
        assert header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64
        names = demangled(sorted(left_to_the_loader(path))).values()
        assert "SSL_new" in names
        others = [
            name
            for name in names
            if not (name in portable or re.search(r"^_?Py|\b(kj|capnp)::", name))
        ]
        assert others == [], path


def test_run_paths_are_written_as_macos_reads_them(torch_folder):
    library = read(BUILD / "client/cpp/libteletensor.dylib")
    paths = [each.path for each in library.rpaths]
    assert any(path.startswith("@loader_path") for path in paths)
    assert not any("ORIGIN" in path for path in paths)
