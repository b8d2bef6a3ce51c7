"""Root filesystems for bubblewrap: the Dockerfile's, built with no daemon, or this machine's."""

import contextlib
import dataclasses
import json
import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

from harness import ROOT

RELEASE = "trixie"
BASE = f"localhost/teletensor-base:{RELEASE}"
MICROMAMBA = "localhost/teletensor-micromamba"


@dataclasses.dataclass
class Image:
    mounts: list  # As bubblewrap's arguments.
    config: dict  # As in an image.


def checkout_as_image(target):
    """Stands in for an image, with this checkout's build."""
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH")}
    variables["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    config = {"User": "10001:10001", "WorkingDir": str(ROOT)}
    if target != "client":
        variables |= {"TELETENSOR_STATE": "/var/lib/teletensor", "TELETENSOR_LISTEN": "0.0.0.0"}
        config |= {"Entrypoint": ["teletensor"], "Cmd": ["serve"]}
        config |= {"Healthcheck": {"Test": ["CMD", "teletensor", "status"]}}
    config["Env"] = [f"{name}={value}" for name, value in variables.items()]
    return Image(["--ro-bind", "/", "/", "--bind", "/tmp", "/tmp", "--tmpfs", "/var/lib"], config)


def why_no_buildah():
    missing = [name for name in ("buildah", "debootstrap", "micromamba") if not shutil.which(name)]
    if missing:
        return f"without a Docker engine this needs {' and '.join(missing)}"
    return None if os.geteuid() == 0 else "without a Docker engine, only root can build the images"


class Buildah(contextlib.ExitStack):
    """Keeps its layers in ./dev's cache, apart from the machine's own images."""

    def __call__(self, *words, **options):
        store = Path(os.environ["TELETENSOR_DEV_CACHE"], "images")
        command = ["buildah", f"--root={store}/root", f"--runroot={store}/run", *map(str, words)]
        options = {"stdout": subprocess.PIPE, "text": True, "check": True} | options
        return (subprocess.run(command, **options).stdout or "").strip()

    def open(self, name):
        container = self("from", "--pull-never", name)
        self.callback(self, "rm", container)
        return container

    def make_base(self):
        if self("images", "--quiet", BASE, check=False, stderr=subprocess.DEVNULL):
            return
        container = self.open("scratch")
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["debootstrap", "--variant=minbase", RELEASE, folder], check=True)
            shutil.rmtree(Path(folder, "var/cache/apt/archives"))
            Path(folder).chmod(0o755)
            self("copy", container, folder, "/")
        # So that pip and micromamba work behind a proxy that this machine trusts.
        self("copy", container, ssl.get_default_verify_paths().cafile, "/etc/host-authorities.pem")
        for name in ("PIP_CERT", "MAMBA_SSL_VERIFY"):
            self("config", f"--env={name}=/etc/host-authorities.pem", container)
        self("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        self("commit", "--format=docker", container, BASE)

    def make_micromamba(self):
        container = self.open("scratch")
        self("copy", container, shutil.which("micromamba"), "/bin/micromamba")
        self("commit", "--format=docker", "--timestamp=0", container, MICROMAMBA)

    def build(self, target, *flags):
        self.make_base()
        self.make_micromamba()
        name = f"localhost/teletensor:{target}"
        self(
            *("build", "--isolation=chroot", "--format=docker", "--layers", "--pull-never"),
            *(f"--file={ROOT}/docker/Dockerfile", f"--build-arg=BASE={BASE}"),
            *(f"--build-arg=MICROMAMBA={MICROMAMBA}", f"--target={target}", f"--tag={name}"),
            *(*flags, ROOT),
            stdout=None,
        )
        config = json.loads(self("inspect", "--type=image", name))["Docker"]["config"]
        root = self("mount", self.open(name))
        Path(root, "etc/hosts").touch()
        return Image(["--ro-bind", root, "/", "--tmpfs", "/tmp"], config)


def run(image, word, *flags):
    """A server's command with that word, alone. The flags are bubblewrap's."""
    uid, gid = image.config["User"].split(":")
    command = ["bwrap", "--unshare-all", "--uid", uid, "--gid", gid, "--die-with-parent"]
    command += [*image.mounts, "--proc", "/proc", "--dev", "/dev", "--clearenv"]
    command += ["--perms", "700", "--tmpfs", "/var/lib/teletensor"]
    for each in image.config["Env"]:
        command += ["--setenv", *each.split("=", 1)]
    command += [*flags, *image.config["Entrypoint"], word]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout + result.stderr
