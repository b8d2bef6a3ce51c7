#!/usr/bin/env bash
# Prints those of this machine's GPUs, for -Dgpu_architectures. With none it prints one, which is
# enough to show that the kernels compile.
found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
  grep -Ex '[0-9]+\.[0-9]' | tr -d . | sort -nu | paste -sd,)
echo "${found:-90}"
