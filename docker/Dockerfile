# The targets are cpu and cuda, which are servers, compiling, which is a larger one for
# torch.compile, and client, for tests. From the checkout's root:
#
#   docker build --file docker/Dockerfile --target cuda --tag teletensor:cuda .
#
# BASE needs apt, and packages no older than Debian 13's. The host's driver is all that CUDA needs
# beyond the wheels that torch brings.

ARG BASE=debian:13-slim
# For the target compiling: cuda or cpu.
ARG KIND=cuda

FROM ${BASE} AS toolchain
# Versions are left to the base's release, so that a rebuild gets its fixes.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends \
      g++ git pkg-config python3-dev python3-venv capnproto libcapnp-dev libuv1-dev libssl-dev \
      libzstd-dev libseccomp-dev libspdlog-dev libcli11-dev nlohmann-json3-dev libtomlplusplus-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH=2.13
ENV PATH=/opt/teletensor/bin:$PATH
# hadolint ignore=DL3013
RUN python3 -m venv /opt/teletensor \
    && pip install --no-cache-dir "torch==${TORCH}.*" numpy meson-python ninja patchelf wheel
WORKDIR /source

FROM toolchain AS cpu-build
COPY . .
RUN pip install --no-cache-dir --no-build-isolation --config-settings=setup-args=-Dcuda=disabled \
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
      --config-settings=setup-args="-Dgpu_architectures=${GPU_ARCHITECTURES}" \
      --config-settings=compile-args="-j$(nproc)" . \
    && python docker/gather.py /gathered

FROM cpu-build AS client
USER 10001:10001
ENV HOME=/tmp
CMD ["python"]

# It keeps the Python, the C++ compiler and the headers with which it was built.
# hadolint ignore=DL3006
FROM ${KIND}-build AS compiling
RUN useradd --no-log-init --uid 10001 --user-group --home-dir /var/lib/teletensor teletensor \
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
