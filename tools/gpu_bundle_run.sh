#!/usr/bin/env bash
# The `run` script of a GPU bundle. It builds against the PyTorch that $PYTHON imports.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: ./run [--cpu] [COMMAND]

  (none)         build, test, run compute-sanitizer and benchmark on cuda:0; --cpu needs no GPU
  build          only build
  test [ARG…]    as ./dev test; the suite compute-sanitizer needs a GPU
  bench [ARG…]   as ./dev bench
  run COMMAND…   run a command with the build on its paths, such as `teletensor serve`
TEXT
}

bundle=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
deps=$bundle/deps
build=$bundle/build
python=$(command -v "${PYTHON:-python3}") || { echo "run: set PYTHON to a Python with PyTorch" >&2; exit 1; }
export TELETENSOR_TEST_DEVICES=cuda:0
cuda=enabled
if [[ ${1:-} == --cpu ]]; then
  TELETENSOR_TEST_DEVICES=cpu:1
  cuda=auto
  shift
fi
export PATH=$build/server:$deps/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
export PKG_CONFIG_PATH=$deps/lib/pkgconfig
export PYTHONPATH=$build/client/python${PYTHONPATH:+:$PYTHONPATH}
# The bundle's OpenSSL and libstdc++ may be newer than the machine's, which Python would load first.
export LD_LIBRARY_PATH=$deps/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} LDFLAGS=-L$deps/lib

compile() {
  "$python" -c 'import torch' || { echo "run: set PYTHON to a Python with PyTorch" >&2; exit 1; }
  local architectures
  architectures=$("$bundle/source/tools/gpu_architectures.sh")
  [[ -e $build/build.ninja ]] ||
    CPPFLAGS="-isystem $deps/include" meson setup "$build" "$bundle/source" \
      -Dpython="$python" -Dlibtorch=enabled -Dcpu=disabled -Dtests=enabled \
      -Dcuda=$cuda -Dgpu_architectures="$architectures"
  ninja -C "$build" -j "$(nproc)"
} >&2

require_tools_and_device() {
  "$python" -c 'import psutil, pytest, pytest_timeout' 2>/dev/null ||
    export PYTHONPATH=$PYTHONPATH:$deps/python PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
      PYTEST_PLUGINS=pytest_timeout
  [[ $TELETENSOR_TEST_DEVICES == cpu:1 ]] ||
    "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    { echo "run: this PyTorch finds no GPU; use --cpu to check the bundle without one" >&2; exit 1; }
}

run_tests() {
  PYTEST_ADDOPTS="-m 'not pretrained'" "$python" "$bundle/source/tools/run_tests.py" --build "$build" "$@"
}

run_benchmarks() { "$python" "$bundle/source/bench/run.py" --build "$build" "$@"; }

command=${1:-all}
shift || true
case $command in
  all)
    require_tools_and_device
    compile
    status=0
    run_tests || status=$?
    [[ $cuda == auto ]] || run_tests compute-sanitizer || status=$?
    run_benchmarks --check || status=$?
    exit "$status"
    ;;
  build) compile ;;
  test) require_tools_and_device; compile; run_tests "$@" ;;
  bench) require_tools_and_device; compile; run_benchmarks "$@" ;;
  run) compile; exec "$@" ;;
  *) usage >&2; exit 2 ;;
esac
