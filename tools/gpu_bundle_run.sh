#!/usr/bin/env bash
# The `run` script of a GPU bundle. It builds against the PyTorch that $PYTHON imports.
set -euo pipefail

bundle=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=$(command -v "${PYTHON:-python3}") && "$python" -c 'import torch' ||
  { echo "run: set PYTHON to a Python with PyTorch" >&2; exit 1; }
exec "$python" "$bundle/source/tools/gpu_check.py" "$@"
