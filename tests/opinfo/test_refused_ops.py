"""Every ATen op has a way to run on dense remote tensors, or is listed with the reason why not."""

import fnmatch
import tomllib
from pathlib import Path

import torch

import teletensor

GROUPS = tomllib.loads(Path(__file__).with_name("refused_ops.toml").read_text())
COMPOSITES = [
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
]


def test_each_op_is_served_or_has_a_reason():
    with teletensor.local_server() as server:
        teletensor.connect(server.link)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    refused = {
        name.removeprefix("aten::").partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and not any(has_kernel(name, key) for key in ["PrivateUse1", *COMPOSITES])
    }
    explained = set()
    for group in GROUPS.values():
        matches = {
            name for pattern in group["ops"].split() for name in fnmatch.filter(refused, pattern)
        }
        assert matches, group["reason"]
        explained |= matches
    assert sorted(refused - explained) == []
