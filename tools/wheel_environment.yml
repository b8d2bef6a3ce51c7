# What `./dev wheel` builds in, once it has added Python and PyPI's torch.
#
# The extension shares a process with torch, and so must do with the system's libstdc++. GCC 12's
# is in Debian 12 and Ubuntu 22.04, and these are the last builds of the libraries that fit it.
name: teletensor-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=12
  - capnproto=1.1
  - spdlog=1.15
  - sysroot_linux-64=2.34
  - ccache
  - pkg-config
  - libuv
  - zstd
  - openssl>=3
  - libseccomp
  - cli11
  - nlohmann_json
  - tomlplusplus
  - libhwy>=1.3
  - wgpu-native=27
  - webgpu-headers
  - patchelf
  # For the conformance suite, which the GPU smoke test's wheel has.
  - dlpack
  - gtest=1.15
  - pip
