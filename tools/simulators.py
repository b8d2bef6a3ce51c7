"""The variables that put a program on a machine with simulated GPUs."""

import os
from pathlib import Path

Variables = dict[str, str]


def _settings(**given: object) -> Variables:
    return {f"SIMULATED_{name.upper()}": str(value) for name, value in given.items()}


def nvidia(build: Path, base: Variables | None = None, **settings: object) -> Variables:
    """Its ATen ops only leave zeros. The settings are those of the simulator's driver.cpp."""
    folder, base = build / "tests/cuda/simulator", base or {}
    return (
        base
        | _settings(**settings)
        | {
            "LD_LIBRARY_PATH": f"{folder}:{(os.environ | base).get('LD_LIBRARY_PATH', '')}",
            "TELETENSOR_PLUGIN_PATH": f"{folder}:{base.get('TELETENSOR_PLUGIN_PATH', '')}",
        }
    )


def amd(build: Path, root: Path, **settings: object) -> Variables:
    """The driver's files are made below `root`. The settings are those of its runtime.cpp."""
    (root / "dev/dri").mkdir(parents=True, exist_ok=True)
    for name in ("kfd", "dri/renderD128"):
        (root / "dev" / name).touch()
    # The root is in the path so that a worker may read it.
    folders = f"{build / 'tests/rocm/simulator'}:{root}"
    return _settings(root=root, **settings) | {"TELETENSOR_PLUGIN_PATH": folders}
