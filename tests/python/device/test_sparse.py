"""Sparse COO and CSR tensors, beside the CPU's."""

import copy
import io
import itertools
import re

import pytest
import torch
from torch import nn

import teletensor
from harness import ROOT, cost_of

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = [torch.sparse_coo, torch.sparse_csr]


def matrix(seed, rows=5, columns=4, dtype=torch.float32):
    """Its third row is empty."""
    values = torch.rand(rows, columns, generator=torch.Generator().manual_seed(seed))
    values[2] = 0
    return ((values - 0.75) * (values > 0.5) * (2 if dtype.is_floating_point else 40)).to(dtype)


def repeated():
    """Out of order, and with one index twice."""
    indices = [[4, 0, 4, 1], [1, 3, 1, 0]]
    return torch.sparse_coo_tensor(
        indices, [0.25, -0.5, 0.125, 0.375], (5, 4), check_invariants=True
    )


def seen(result):
    if not isinstance(result, torch.Tensor):
        return result
    return (
        result.layout == torch.strided,
        result.layout == torch.sparse_coo,
        result.detach().cpu().to_dense(),
    )


def same_on_both(device, function, *tensors):
    expected = function(*map(torch.clone, tensors))
    torch.testing.assert_close(
        seen(function(*(each.to(device) for each in tensors))), seen(expected), equal_nan=True
    )


@pytest.mark.parametrize("layout", [*LAYOUTS, torch.sparse_csc])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.complex64])
def test_conversions_give_the_cpus_parts(device, layout, dtype):
    dense = matrix(0, dtype=dtype)
    for other in (*LAYOUTS, torch.sparse_csc):
        expected = dense.to_sparse(layout=layout).to_sparse(layout=other)
        made = dense.to(device).to_sparse(layout=layout).to_sparse(layout=other)
        torch.testing.assert_close(made.cpu(), expected)
        assert expected.to(device).to_dense().cpu().equal(dense)


def test_coalescing_sums_and_sorts(device):
    made, expected = repeated().to(device).coalesce(), repeated().coalesce()
    assert made.indices().cpu().equal(expected.indices())
    assert made.values().cpu().equal(expected.values())


BINARY = {
    "add": lambda a, b, dense: a.add(b, alpha=2),
    "add_": lambda a, b, dense: a.add_(b),
    "dense add": lambda a, b, dense: dense.add(a, alpha=-3),
    "dense add_": lambda a, b, dense: dense.add_(a, alpha=0.5),
    "mul": lambda a, b, dense: a * b,
    "mul_": lambda a, b, dense: a.mul_(3),
    "mul dense": lambda a, b, dense: a * dense,
    "mask": lambda a, b, dense: dense.sparse_mask(a),
    "mm": lambda a, b, dense: a @ dense.t(),
    "mm from the left": lambda a, b, dense: dense.t() @ a,
    "mv": lambda a, b, dense: a.mv(dense[0]),
    "addmm": lambda a, b, dense: torch.addmm(dense[:, :1], a, dense.t(), beta=2, alpha=3),
    "t": lambda a, b, dense: a.t().to_dense(),
    "sum": lambda a, b, dense: a.sum().to_dense(),
}


@pytest.mark.parametrize("name", BINARY)
def test_arithmetic(device, name):
    dense = matrix(3) + 1
    for layout in LAYOUTS:
        same_on_both(
            device, BINARY[name], *(matrix(seed).to_sparse(layout=layout) for seed in (1, 2)), dense
        )
    same_on_both(device, BINARY[name], repeated(), matrix(2).to_sparse(), dense)
    same_on_both(device, BINARY[name], torch.zeros(5, 4).to_sparse(), matrix(2).to_sparse(), dense)


def test_a_batch_of_csr_matrices_is_scaled(device):
    batch = torch.stack([matrix(1), matrix(1) * 2]).to_sparse_csr()
    same_on_both(device, lambda x: x * 3, batch)


def listed(name):
    source = (ROOT / "client/python/device/sparse.cpp").read_text()
    return "".join(
        re.findall(r'"(.*?)"', re.search(rf"{name} =(.*?);", source, re.DOTALL)[1])
    ).split()


CALLS = {
    "threshold_backward": lambda x: torch.ops.aten.threshold_backward(x, x, 0),
    "zero": lambda x: x.zero_(),
    "any": torch.any,
    "cat": lambda x: torch.cat([x, x], 1),
    "div": lambda x: x.div(4).div_(2),
    "nan_to_num": torch.nan_to_num,
    "narrow_copy": lambda x: x.narrow_copy(0, 1, 4),
    "norm": torch.norm,
    "permute": lambda x: x.permute(1, 0),
    "pow": lambda x: x.pow(2),
    "sparse_resize": lambda x: x.sparse_resize_((6, 6), 2, 0),
    "sparse_resize_and_clear": lambda x: x.sparse_resize_and_clear_((2, 6), 1, 1),
    "sub": lambda x: x - 3 * x,
    "unsqueeze": lambda x: x.unsqueeze(1),
    "zeros": torch.zeros_like,
    "fill": lambda x: x.fill_(2),
    "resize": lambda x: x.resize_(7, 4),
    "sum": lambda x: x.sum(0) if x.is_sparse else x.sum(),
    "copy": lambda x: torch.empty_like(x).copy_(x),
    "clone": lambda x: x.clone().double(),
}


@pytest.mark.parametrize("name", sorted({*listed("kOfValues"), *CALLS}))
def test_the_cpus_kernels_that_are_borrowed_read_no_memory(device, name):
    """One that did would crash, since a remote tensor's address leads nowhere."""
    functions = (
        [CALLS[name]]
        if name in CALLS
        else [getattr(torch, name), getattr(torch.Tensor, f"{name}_", torch.clone)]
    )
    samples = [] if name in listed("kOnlyCompressed") else [repeated(), matrix(1).to_sparse()]
    samples += [] if name in listed("kOnlyCoo") else [matrix(1).to_sparse_csr()]
    compared = 0
    for function, sample in itertools.product(functions, samples):
        try:
            function(sample.clone())
        except RuntimeError:
            continue
        same_on_both(device, function, sample)
        compared += 1
    assert compared


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_products_gradients(device, layout):
    def gradients(sparse, dense):
        leaves = sparse.requires_grad_(), dense.requires_grad_()
        grads = torch.autograd.grad(torch.sparse.mm(*leaves).sin().sum(), leaves)
        return [seen(each) for each in grads]

    same_on_both(device, gradients, matrix(1).to_sparse(layout=layout), matrix(2, 4, 3) + 1)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("SparseAdam", {}), ("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})],
)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_embeddings_train(device, kind, optimizer, options):
    torch.manual_seed(0)
    table, batches = kind(20, 3, padding_idx=2, sparse=True), torch.randint(20, (4, 3, 5))

    def train(table, batches):
        stepper = getattr(torch.optim, optimizer)(table.parameters(), lr=0.1, **options)
        for batch in batches:
            stepper.zero_grad()
            (table(batch).sin().sum() + table(batch[:1]).sum()).backward()
            assert table.weight.grad.is_sparse
            stepper.step()
        return table.weight

    expected = train(copy.deepcopy(table), batches)
    torch.testing.assert_close(train(table.to(device), batches.to(device)).cpu(), expected)


def test_a_product_does_not_wait(device):
    dense = matrix(2, 4, 3).to(device)
    for sparse in (repeated().to(device), matrix(1).to_sparse_csr().to(device)):
        assert cost_of(device, lambda sparse=sparse: sparse @ dense).round_trips == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_prints_saves_and_comes_home_in_a_nest(device, layout):
    local = matrix(1).to_sparse(layout=layout)
    made = local.to(device)
    assert re.sub(r"\s|,\s+device='[\w:]+'", "", str(made)) == re.sub(r"\s", "", str(local))
    torch.save(made, file := io.BytesIO())
    file.seek(0)
    with pytest.raises(TypeError, match="to_dense"):
        teletensor.later(made)
    loaded = torch.load(file)
    assert loaded.device == made.device
    torch.testing.assert_close(teletensor.to_cpu({"x": loaded}), {"x": local})


def test_bad_indices_are_errors(device):
    values = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="size is inconsistent with indices"):
        torch.sparse_coo_tensor([[0, 7]], values, (3,), check_invariants=True, device=device)
    with pytest.raises(RuntimeError, match="0 <= col_indices < 2"):
        torch.sparse_csr_tensor(
            [0, 1, 2], [0, 2], values, (2, 2), check_invariants=True, device=device
        )
    for indices in ([[0, 7], [0, 1]], [[0, 1], [0, 7]]):
        unchecked = torch.sparse_coo_tensor(
            indices, values, (2, 2), check_invariants=False, device=device
        )
        with pytest.raises((IndexError, RuntimeError), match=r"out of|idx to be 7"):
            (unchecked @ torch.ones(2, 2, device=device)).cpu()
    assert values.sum().item() == 2


def test_a_step_after_a_failed_op_leaves_the_table_as_it_was(device):
    table = nn.Embedding(4, 2, sparse=True).to(device)
    optimizer, before = torch.optim.SGD(table.parameters(), lr=1), table.weight.detach().cpu()

    def step():
        table(torch.tensor([1, 9], device=device)).sum().backward()
        optimizer.step()
        torch.remote.synchronize(device)

    with pytest.raises(IndexError):
        step()
    assert table.weight.grad is None
    assert table.weight.detach().cpu().equal(before)
