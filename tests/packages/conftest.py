"""Two installs, made as the README says: the wheel with a new torch, and source with an old one."""

import shutil
import sys

import pytest

import readme
import wheel_inputs
from harness import ROOT, run_program
from places import INSTALLER, OLDER_TORCH, Place

HOUR = 3600


def make_wheel(folder, *flags):
    (command,) = readme.starting("./dev wheel")
    return run_program(*command.split(), *flags, f"--into={folder}/dist", seconds=2 * HOUR)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return folder / make_wheel(folder)


@pytest.fixture(scope="session")
def from_wheel(wheel):
    place = Place(wheel.parents[1])
    (command,) = readme.starting("pip install dis")
    place.run("sh", "-c", command)
    return place


@pytest.fixture(scope="session")
def client_only(tmp_path_factory, from_wheel):
    """A folder for PYTHONPATH, since its own torch would take gigabytes more."""
    folder = tmp_path_factory.mktemp("client")
    python = from_wheel.python("import platform; print(platform.python_version())")
    wheel = make_wheel(
        folder, "--client-only", f"--torch={wheel_inputs.TORCHES[-1]}", f"--python={python}"
    )
    from_wheel.run("pip", "install", "--no-deps", f"--target={folder}/packages", wheel)
    return folder / "packages"


@pytest.fixture(scope="session")
def from_git(tmp_path_factory):
    place = Place(tmp_path_factory.mktemp("git"), hidden=sys.prefix)
    repository = place.folder / "repository"
    for name in run_program("git", "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--message=All"]):
        run_program(*git, *words)

    # This machine's apt may lack the README's packages, so the same ones come from conda-forge.
    tools = wheel_inputs.environment(INSTALLER, wheel_inputs.PYTHONS[0], wheel_inputs.TORCHES[0])
    (constraints := place.folder / "constraints").write_text(f"torch=={OLDER_TORCH}.*")
    (command,) = readme.starting("pip install git")
    place.run(
        *("sh", "-c", "PATH=$PATH:$TOOLS " + command.replace("URL", repository.as_uri())),
        TOOLS=tools / "bin",
        CXX=tools / "bin/g++",
        PKG_CONFIG=tools / "bin/pkg-config",
        PKG_CONFIG_PATH=f"{tools}/lib/pkgconfig:{tools}/share/pkgconfig",
        CPPFLAGS=f"-isystem {tools}/include",
        LDFLAGS=f"-L{tools}/lib -Wl,-rpath,{tools}/lib",
        PIP_CONFIG_SETTINGS="setup-args=-Dcuda=disabled",  # The wheel covers it.
        PIP_CONSTRAINT=constraints,
        PIP_BUILD_CONSTRAINT=constraints,
    )
    return place
