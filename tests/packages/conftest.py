"""Two installs, made as the README says: a wheel for one torch, and source for a later one."""

import shutil
import sys

import pytest

import build_wheel
import readme
from harness import ROOT, run_program
from places import Place

NEWER_TORCH = "2.16"
HOUR = 3600


def make_wheel(folder, *flags):
    (command,) = readme.starting("./dev wheel")
    return run_program(*command.split(), *flags, f"--into={folder}/dist", seconds=HOUR)


@pytest.fixture(scope="session")
def from_wheel(tmp_path_factory):
    place = Place(tmp_path_factory.mktemp("wheel"))
    make_wheel(place.folder)
    (command,) = readme.starting("pip install dis")
    place.run("sh", "-c", command)
    return place


@pytest.fixture(scope="session")
def client_only(tmp_path_factory, from_wheel):
    """A folder for PYTHONPATH, since its own torch would take gigabytes more."""
    folder = tmp_path_factory.mktemp("client")
    wheel = make_wheel(folder, "--client-only")
    from_wheel.run("pip", "install", "--no-deps", f"--target={folder}/packages", wheel)
    return folder / "packages"


@pytest.fixture(scope="session")
def from_git(tmp_path_factory, from_wheel):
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
    tools = build_wheel.prefix_for(build_wheel.users_python(), build_wheel.usual_torch())
    (constraints := place.folder / "constraints").write_text(f"torch=={NEWER_TORCH}.*")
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
