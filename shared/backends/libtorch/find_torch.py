"""Prints, one to a line, what the build needs to know about a package `torch`.

The argument is its folder. If that is empty, it is the one that this Python would import.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

if sys.argv[1]:
    package = Path(sys.argv[1])
elif spec := importlib.util.find_spec("torch"):
    package = Path(str(spec.origin)).parent
else:
    sys.exit(f"{sys.executable} has no torch; install it there")
# A wheel keeps its headers in the package; conda keeps them in the environment.
headers = next(
    folder
    for folder in (package / "include", Path(sys.prefix) / "include")
    if (folder / "ATen").is_dir()
)
version = runpy.run_path(str(package / "version.py"))["__version__"]
print(version, headers, package / "lib", sep="\n")
