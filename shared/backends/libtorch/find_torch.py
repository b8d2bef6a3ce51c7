"""Prints, one to a line, what the build needs to know about the torch that this Python imports."""

import sys
from pathlib import Path

import torch

package = Path(torch.__file__).parent
# A wheel keeps its headers in the package; conda keeps them in the environment.
headers = next(
    folder
    for folder in (package / "include", Path(sys.prefix) / "include")
    if (folder / "ATen").is_dir()
)
print(torch.__version__, headers, package / "lib", sep="\n")
