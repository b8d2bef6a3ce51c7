"""What PyTorch does with a tensor's address works as it does for a CUDA tensor."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils import dlpack

pytestmark = pytest.mark.usefixtures("known_values")


def by_legacy_format(value):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bfloat16])
@pytest.mark.parametrize("again", [lambda x: pickle.loads(pickle.dumps(x)), by_legacy_format])
def test_a_tensor_is_pickled_by_value_and_comes_back_on_its_device(device, again, dtype):
    values = torch.arange(12).view(3, 4).to(dtype)
    for view in (lambda x: x, lambda x: x[1:, ::2].t(), lambda x: x[:0].clone()):
        x = view(values.to(device))
        loaded = again({"x": x})["x"]
        x.zero_()
        assert (loaded.device, loaded.stride()) == (device, x.stride())
        assert torch.equal(loaded.cpu(), view(values))


@pytest.mark.parametrize("export", [lambda x: x, dlpack.to_dlpack])
def test_dlpack_shares_the_memory_and_keeps_it_alive(device, export):
    x = torch.arange(6, device=device)
    shared = torch.from_dlpack(export(x[2::2]))
    shared.neg_()
    assert x.tolist() == [0, 1, -2, 3, -4, 5]
    x.add_(1)
    del x
    torch.full([6], 9, device=device)
    assert (shared.device, shared.tolist()) == (device, [-1, -3])


def test_dlpack_copies_to_the_cpu_when_it_is_asked_to(device):
    x = torch.arange(3.0, device=device)
    assert torch.equal(torch.from_dlpack(x, device="cpu", copy=True), torch.arange(3.0))
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises((BufferError, RuntimeError), match=r"(?i)device"):
        np.from_dlpack(x)


def test_a_slice_of_a_storage_is_a_part_of_it(device):
    x = torch.arange(4, dtype=torch.uint8, device=device)
    x.untyped_storage()[1:3].fill_(7)
    assert x.tolist() == [0, 7, 7, 3]
