# The one environment that builds, tests and lints teletensor. ./dev creates it.
name: teletensor
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - gxx=14
  - meson>=1.3
  - ninja
  - ccache
  - pkg-config
  # Libraries
  - capnproto>=1.1,<2
  - libuv
  - libseccomp
  - openssl>=3
  - zstd
  - spdlog
  - cli11
  - nlohmann_json
  - tomlplusplus
  - onednn
  - libhwy
  - dlpack
  - wgpu-native=27
  - webgpu-headers
  - libvulkan-loader
  - python=3.12
  - pytorch-cpu=2.13
  - pybind11
  - numpy
  - tqdm
  # Tests, demo and benchmarks
  - gtest
  - cmake  # to build a program against the installed library
  - pytest
  - pytest-timeout
  - psutil
  - bubblewrap
  - mesa-lavapipe  # a Vulkan driver that computes on the CPU
  - docker-compose  # to check the Compose files
  - transformers=5
  - accelerate
  - peft
  - timm
  - torchvision
  - ipykernel
  # Linters
  - clang-format=22
  - clang-tools=22
  - clang-22  # the built-in headers that clang-tidy parses with
  - ruff
  - mypy
