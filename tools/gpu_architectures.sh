#!/usr/bin/env bash
# Prints those of this machine's GPUs, for -Dgpu_architectures. For a vendor that has none here it
# prints one, which is enough to show that the kernels compile.
nvidia=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
  grep -Ex '[0-9]+\.[0-9]' | tr -d . | sort -nu | paste -sd,)
amd=$(PATH=$PATH:${ROCM_PATH:-/opt/rocm}/bin rocminfo 2>/dev/null |
  sed -En 's/^ *Name: *(gfx[0-9a-f]+) *$/\1/p' | sort -u | paste -sd,)
echo "${nvidia:-90},${amd:-gfx90a}"
