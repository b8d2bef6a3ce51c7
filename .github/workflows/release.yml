# For a tag such as v0.2.0, this builds the wheels and the images, and attaches the wheels to a draft
# of the release. Started by hand, it only builds.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: ${{ matrix.name }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        name: [teletensor, teletensor-client]
        include:
          - name: teletensor
            settings: setup-args=-Dpython=/tmp/teletensor-release/environment/bin/python setup-args=-Dserver=enabled setup-args=-Dcuda=enabled
          - name: teletensor-client
            settings: setup-args=-Dpython=/tmp/teletensor-release/environment/bin/python setup-args=-Dserver=disabled setup-args=-Dcpu=disabled
          - name: teletensor
            runner: macos-14
            settings: setup-args=-Dserver=disabled setup-args=-Dcpu=disabled
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for three versions of torch
        if: runner.os == 'Linux'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: pip install cibuildwheel==4.4.0
      - run: cibuildwheel --output-dir dist
        env:
          CIBW_CONFIG_SETTINGS: ${{ matrix.settings }}
          TELETENSOR_WHEEL_NAME: ${{ matrix.name }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}-${{ matrix.runner }}
          path: dist/*.whl

  images:
    name: The ${{ matrix.target }} image
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda, wgpu, compiling]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - name: Build
        run: docker build --file docker/Dockerfile --target "$TARGET" --tag image .
        env:
          TARGET: ${{ matrix.target }}
      - name: Push
        if: github.ref_type == 'tag'
        run: |
          name="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$TARGET"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag image "$name"
          docker push "$name"
        env:
          TARGET: ${{ matrix.target }}
          TOKEN: ${{ github.token }}

  release:
    if: github.ref_type == 'tag'
    needs: [wheels, images]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
