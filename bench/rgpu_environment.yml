# For the benchmarks' peer, rgpu, which needs a later PyTorch than ours. ./dev bench creates it.
name: teletensor-rgpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14
  - numpy
  - transformers=5
  - pip
  - pip:
    - rgpu==0.1.1
