"""As near as Linux comes to a Mac's build: no server, Clang, libc++ and only POSIX's headers."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from harness import ROOT, run_program

POSIX = {
    *("arpa/inet.h", "dlfcn.h", "fcntl.h", "netdb.h", "netinet/in.h", "netinet/tcp.h", "poll.h"),
    *("pthread.h", "spawn.h", "sys/mman.h", "sys/socket.h", "sys/stat.h", "sys/wait.h", "unistd.h"),
}
LIBRARIES = ("ATen/", "c10/", "torch/", "pybind11/", "capnp/", "kj/", "openssl/", "uv.h")
LIBRARIES += ("CLI/", "nlohmann/", "toml++/", "dlpack/", "zstd.h", "teletensor/")
LIBRARIES += ("cuda_fp16.h",)  # Only nvcc takes that branch.


@pytest.mark.timeout(3600)
def test_the_client_compiles_as_on_a_mac():
    build = ROOT / "build-client"
    if not (build / "build.ninja").exists():
        run_program(
            *("env", f"CXX=ccache {os.environ['TELETENSOR_TEST_CLANG']}", "meson", "setup", build),
            *("-Dserver=disabled", "-Dcuda=disabled", "-Dcpu=disabled", "-Dlibtorch=enabled"),
            *("-Doptimization=0", "-Dwerror=true"),
            f"-Dcpp_args=-nostdinc++ -isystem {sys.prefix}/include/c++/v1",
        )
    run_program("ninja", "-C", build, "build.ninja")
    entries = json.loads((build / "compile_commands.json").read_text())
    # The libraries here are for libstdc++, so nothing can be linked. Plugins are the server's.
    objects = [each["output"] for each in entries if "/libteletensor-" not in each["output"]]
    assert any("/_C." in name for name in objects)
    run_program("ninja", "-C", build, f"-j{os.cpu_count()}", *objects, seconds=3600)

    read = set(run_program("ninja", "-C", build, "-t", "deps").split())
    assert any(name.endswith("c++/v1/vector") for name in read)
    included = {
        header
        for name in read
        if name.startswith("../")
        for header in re.findall(r"#\s*include <(.*\..*)>", Path(build, name).read_text())
    }
    assert {header for header in included if not header.startswith(LIBRARIES)} <= POSIX
