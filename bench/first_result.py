"""Prints the seconds from a new process's `connect` to its first result: `first_result.py LINK`."""

import sys
import time

import torch

import teletensor

if __name__ == "__main__":
    start = time.perf_counter()
    total = (torch.ones(4, device=teletensor.connect(sys.argv[1])) + 1).sum().item()
    print(time.perf_counter() - start)
    assert total == 8
