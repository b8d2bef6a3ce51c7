# The targets are cpu, cuda, rocm and wgpu, which are servers, compiling, which is a larger one for
# torch.compile, and client, for tests. From the checkout's root:
#
#   docker build --file docker/Dockerfile --target cuda --tag teletensor:cuda .
#
# BASE needs apt, and packages no older than Debian 13's. The host's driver is all that CUDA needs
# beyond the wheels that torch brings.

ARG BASE=debian:13-slim
# For the target compiling: cuda or cpu.
ARG KIND=cuda
# For the target rocm: pytorch, or debian for that system's older ROCm and only C++ clients.
ARG ROCM=pytorch
# conda-forge has a WebGPU library, which Debian lacks, and a Highway that is new enough.
ARG MICROMAMBA=mambaorg/micromamba:2

# hadolint ignore=DL3006
FROM ${MICROMAMBA} AS micromamba

FROM ${BASE} AS compilers
# Versions are left to the base's release, so that a rebuild gets its fixes.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends \
      g++ git pkg-config python3-dev python3-venv capnproto libcapnp-dev libuv1-dev libssl-dev \
      libzstd-dev libseccomp-dev libspdlog-dev libcli11-dev nlohmann-json3-dev libtomlplusplus-dev \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/teletensor/bin:$PATH
# hadolint ignore=DL3013
RUN python3 -m venv /opt/teletensor && pip install --no-cache-dir meson-python ninja patchelf wheel
COPY --from=micromamba /bin/micromamba /usr/local/bin/
RUN micromamba create --yes --no-deps --root-prefix /mamba --prefix /opt/teletensor/forge \
      --channel conda-forge 'onednn=*=omp*' 'libhwy>=1.3' wgpu-native=27 webgpu-headers \
    && mkdir /opt/teletensor/licenses \
    && find /mamba -path '*/info/licenses' -execdir sh -c \
      'cp -r licenses "/opt/teletensor/licenses/$(basename "${PWD%/info}")"' \; \
    && rm -rf /mamba
ENV LDFLAGS="-L/opt/teletensor/forge/lib -Wl,-rpath,/opt/teletensor/forge/lib" \
    CPPFLAGS="-isystem /opt/teletensor/forge/include" PKG_CONFIG_PATH=/opt/teletensor/forge/lib/pkgconfig
WORKDIR /source

FROM compilers AS toolchain
ARG TORCH=2.16
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "torch==${TORCH}.*" torchvision numpy

FROM toolchain AS cpu-build
COPY . .
RUN pip install --no-cache-dir --no-build-isolation --config-settings=setup-args=-Dcuda=disabled \
      --config-settings=setup-args=-Dcpu=enabled --config-settings=setup-args=-Dwgpu=disabled \
      --config-settings=compile-args="-j$(nproc)" . \
    && python docker/gather.py /gathered

FROM toolchain AS cuda-build
ARG GPU_ARCHITECTURES=75,80,86,89,90,100,120
# Naming torch again keeps the compiler to the version of its libraries.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "torch==$(python -c 'import torch; print(torch.__version__.split("+")[0])')" \
      "cuda-toolkit[nvcc,cccl,crt,nvvm]"
COPY . .
RUN pip install --no-cache-dir --no-build-isolation --config-settings=setup-args=-Dcuda=enabled \
      --config-settings=setup-args=-Dcpu=enabled --config-settings=setup-args=-Dwgpu=disabled \
      --config-settings=setup-args="-Dgpu_architectures=${GPU_ARCHITECTURES}" \
      --config-settings=compile-args="-j$(nproc)" . \
    && python docker/gather.py /gathered

# PyTorch's index has AMD's libraries and compiler as wheels.
FROM compilers AS rocm-from-pytorch
ARG TORCH=2.16
ARG ROCM_INDEX=https://download.pytorch.org/whl/rocm7.14
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --index-url "${ROCM_INDEX}" "torch==${TORCH}.*" torchvision "rocm[devel]" \
    && rocm-sdk init
ENV LIBTORCH=enabled

FROM compilers AS rocm-from-debian
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends \
      hipcc libamdhip64-dev libhipcub-dev librocblas-dev libhipfft-dev librccl-dev \
    && rm -rf /var/lib/apt/lists/*
ENV LIBTORCH=disabled

# hadolint ignore=DL3006
FROM rocm-from-${ROCM} AS rocm-build
# With none, the usual ones that its ROCm supports.
ARG GPU_ARCHITECTURES=
WORKDIR /source
COPY . .
RUN meson setup /build -Dwheel=true \
      -Dpython=/opt/teletensor/bin/python -Dpython.install_env=venv \
      -Drocm=enabled -Dlibtorch="${LIBTORCH}" -Dgpu_architectures="${GPU_ARCHITECTURES}" \
      -Dcpu=disabled -Dcuda=disabled -Dwgpu=disabled \
    && ninja -C /build -j"$(nproc)" install \
    && cp LICENSE /opt/teletensor/licenses \
    && python docker/gather.py /gathered

# It serves only C++ clients, and so needs no torch.
FROM compilers AS wgpu-build
COPY . .
RUN meson setup /build -Dwheel=true \
      -Dpython=/opt/teletensor/bin/python -Dpython.install_env=venv \
      -Dwgpu=enabled -Dlibtorch=disabled -Dcpu=disabled -Dcuda=disabled \
    && ninja -C /build -j"$(nproc)" install \
    && cp LICENSE /opt/teletensor/licenses \
    && python docker/gather.py /gathered

FROM cpu-build AS client
USER 10001:10001
ENV HOME=/tmp
CMD ["python"]

# It keeps the Python, the C++ compiler and the headers with which it was built, and can pull models.
# hadolint ignore=DL3006
FROM ${KIND}-build AS compiling
# hadolint ignore=DL3013
RUN pip install --no-cache-dir huggingface_hub \
    && useradd --no-log-init --uid 10001 --user-group --home-dir /var/lib/teletensor teletensor \
    && install -d -o teletensor -g teletensor -m 700 /var/lib/teletensor
ENV TELETENSOR_STATE=/var/lib/teletensor TELETENSOR_LISTEN=0.0.0.0:7447 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /var/lib/teletensor
EXPOSE 7447
HEALTHCHECK --interval=15s --timeout=10s --start-period=2m CMD ["teletensor", "status"]
USER 10001:10001
ENTRYPOINT ["teletensor"]
CMD ["serve"]

# The other servers have no Python and no compiler: only the files that gather.py has picked.
FROM ${BASE} AS server
RUN useradd --no-log-init --uid 10001 --user-group --home-dir /var/lib/teletensor teletensor \
    && install -d -o teletensor -g teletensor -m 700 /var/lib/teletensor
ENV TELETENSOR_STATE=/var/lib/teletensor TELETENSOR_LISTEN=0.0.0.0:7447
VOLUME /var/lib/teletensor
EXPOSE 7447
HEALTHCHECK --interval=15s --timeout=10s --start-period=2m CMD ["teletensor", "status"]
ENTRYPOINT ["teletensor"]
CMD ["serve"]

FROM server AS cpu
COPY --from=cpu-build /gathered /
RUN apt-get update && xargs --arg-file=/opt/teletensor/packages apt-get install --yes --no-install-recommends \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001

FROM server AS cuda
COPY --from=cuda-build /gathered /
RUN apt-get update && xargs --arg-file=/opt/teletensor/packages apt-get install --yes --no-install-recommends \
    && rm -rf /var/lib/apt/lists/*
ENV TELETENSOR_DEVICES=cuda:all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM server AS rocm
COPY --from=rocm-build /gathered /
RUN apt-get update && xargs --arg-file=/opt/teletensor/packages apt-get install --yes --no-install-recommends \
    && rm -rf /var/lib/apt/lists/*
ENV TELETENSOR_DEVICES=rocm:all
USER 10001:10001

# Mesa's software driver is taken out, so that a container without its GPU says so.
FROM server AS wgpu
COPY --from=wgpu-build /gathered /
RUN apt-get update && xargs --arg-file=/opt/teletensor/packages apt-get install --yes --no-install-recommends \
      libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/* && rm /usr/share/vulkan/icd.d/lvp_icd*.json
ENV TELETENSOR_DEVICES=wgpu:all
USER 10001:10001
