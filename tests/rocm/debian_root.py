"""A Debian 13 in a folder, with AMD's compiler and libraries, entered with bubblewrap."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import wheel_inputs
from wheel_inputs import ROOT, run

PACKAGES = (
    *("hipcc", "libamdhip64-dev", "libhipcub-dev", "librocblas-dev", "libhipfft-dev"),
    *("librccl-dev", "g++", "meson", "pkg-config", "capnproto", "libcapnp-dev", "libuv1-dev"),
    *("libssl-dev", "libzstd-dev", "libseccomp-dev", "libspdlog-dev", "libcli11-dev"),
    *("nlohmann-json3-dev", "libtomlplusplus-dev", "libdlpack-dev", "libgtest-dev"),
)


def entering(root, *mounts):
    """The start of a command that runs there. It has none of this machine's devices."""
    return [
        *("bwrap", "--bind", root, "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"),
        *("--ro-bind", "/sys", "/sys", "--ro-bind", "/etc/resolv.conf", "/etc/resolv.conf"),
        *("--ro-bind", ROOT, ROOT, "--ro-bind", sys.prefix, sys.prefix, *mounts, "--chdir", "/"),
        *("--unsetenv", "PYTHONPATH", "--unsetenv", "PKG_CONFIG_PATH", "--unsetenv", "CCACHE_DIR"),
        *(
            "--setenv",
            "PATH",
            "/usr/sbin:/usr/bin",
            "--setenv",
            "DEBIAN_FRONTEND",
            "noninteractive",
        ),
    ]


def fetch_debootstrap(folder):
    folder.mkdir()
    subprocess.run(["apt-get", "download", "debootstrap"], cwd=folder, check=True)
    run("dpkg-deb", "--extract", next(folder.glob("*.deb")), folder)


def create(root):
    if os.geteuid() != 0 or not Path("/usr/bin/apt-get").exists():
        sys.exit(
            "making a Debian 13 takes root on a Debian or an Ubuntu; run this in such a system"
        )
    tool = wheel_inputs.cached("debootstrap", fetch_debootstrap)
    variables = os.environ | {"DEBOOTSTRAP_DIR": str(tool / "usr/share/debootstrap")}
    run(tool / "usr/sbin/debootstrap", "--variant=minbase", "trixie", root, variables=variables)
    run(*entering(root), "apt-get", "update")
    run(*entering(root), "apt-get", "install", "--yes", "--no-install-recommends", *PACKAGES)


def find_or_create():
    """TELETENSOR_TEST_ROCM_ROOT may name another system's folder, with another version of ROCm."""
    if given := os.environ.get("TELETENSOR_TEST_ROCM_ROOT"):
        return Path(given)
    key = hashlib.sha256(repr((PACKAGES, ROOT, sys.prefix)).encode()).hexdigest()[:12]
    return wheel_inputs.cached(f"debian-rocm-{key}", create)
