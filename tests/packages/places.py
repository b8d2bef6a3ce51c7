"""Virtual environments in which neither the checkout nor `./dev`'s environment can be seen."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, run_program

DEV_CACHE = Path(os.environ["TELETENSOR_DEV_CACHE"])
INSTALLER = os.environ["TELETENSOR_TEST_INSTALLER"]
# Three minor versions before the wheel's newest, and one that the wheel doesn't fit.
OLDER_TORCH = "2.13"
USERS_PATH = ":".join(
    folder
    for folder in os.environ["PATH"].split(":")
    if not folder.startswith((sys.prefix, str(ROOT)))
)
_DEV_VARIABLES = ("CONDA_PREFIX", "PYTHON", "PKG_CONFIG_PATH", "CCACHE", "TELETENSOR", "LD_")


def make_python(folder, version):
    """One that is not in ./dev's cache."""
    words = "create", "--yes", "--channel=conda-forge", f"--prefix={folder}/python"
    run_program(INSTALLER, *words, f"python={version}", seconds=600)
    return folder / "python/bin/python"


class Place:
    def __init__(self, folder, hidden=DEV_CACHE, python=None):
        self.folder = folder
        python = python or shutil.which("python3", path=USERS_PATH)
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(_DEV_VARIABLES)}
        self.variables["TELETENSOR_STATE"] = str(folder / "state")
        self.enter = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", "--chdir", folder]
        self.enter += ["--tmpfs", ROOT, "--tmpfs", Path(hidden).resolve()]
        self.enter += ["--setenv", "PATH", f"{folder}/venv/bin:{USERS_PATH}"]

    def attempt(self, *words, **variables):
        command = [*self.enter, *words]
        return subprocess.run(
            command, env=self.variables | variables, capture_output=True, text=True, timeout=3600
        )

    def run(self, *words, **variables):
        result = self.attempt(*words, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def python(self, source, **variables):
        return self.run("python", "-c", source, **variables)

    def site_packages(self):
        return next(self.folder.glob("venv/lib/python*/site-packages"))
