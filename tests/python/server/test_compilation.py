"""What a server's compiler makes of a graph before Inductor sees it. Traces run on the CPU."""

import copy
import importlib
import json
import math
import random
import sys

import pytest
import torch
from torch.testing import assert_close

from harness import ROOT

sys.path.append(str(ROOT / "shared"))
compiling, sizes, wire = (
    importlib.import_module(f"compilation.{name}") for name in ("compiling", "sizes", "wire")
)

TABLE = ["float32", [["s0"], 3], [3, 1]]
INDEX = ["int64", [2], [1]]
ROWS = ["float32", [2, 3], [3, 1]]
HOSTILE = '"); system("reboot"); //'


def value(number):
    return {"value": number}


def graph(nodes, inputs=(TABLE, INDEX), output=ROWS, hints=(5,)):
    return {
        "version": 1,
        "hints": list(hints),
        "options": [],
        "inputs": list(inputs),
        "nodes": nodes,
        "outputs": [[len(inputs) + len(nodes) - 1, output]],
    }


EXAMPLE = graph(
    [
        ["aten::embedding", [value(0), value(1)], {}],
        ["aten::gelu", [value(2)], {"approximate": "tanh"}],
        ["aten::full", [[2, 3], {"size": ["s0", 2, "mul"]}], {"device": {"device": None}}],
        ["aten::max.dim", [value(4), 1, True], {}],
        ["item", [value(5), 0], {}],
        ["aten::any", [value(1)], {}],
        ["aten::_assert_async.msg", [value(7), {"message": HOSTILE}], {}],
        ["prims::convert_element_type", [value(6), {"constant": "float32"}], {}],
        ["aten::add.Tensor", [value(3), value(9)], {"alpha": 0.5}],
    ]
)


def parse(source):
    return wire.parse(json.dumps(source).encode())


def trace(source):
    return compiling.Trace(parse(source), torch.device("cpu"))


def run(traced, *inputs):
    return traced.module(torch.empty(len(inputs[0])), *inputs)


def test_a_trace_computes_the_graph_and_has_none_of_its_text():
    traced = trace(EXAMPLE)
    table, index = torch.randn(7, 3), torch.tensor([6, 0])
    output, verdict = run(traced, table, index)
    assert_close(output, torch.nn.functional.gelu(table[index], approximate="tanh") + 7)
    assert verdict == 0
    assert run(traced, table, index * 0)[1] != 0
    assert "reboot" not in traced.module.code
    assert [HOSTILE, None] in json.loads(traced.interface())["requirements"]


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (["aten::from_file", ["none"], {}], "does not compile 'aten::from_file'"),
        (["aten::_print", ["none"], {}], "does not compile"),
        (["aten::add_.Tensor", [value(0), value(0)], {}], "does not compile"),
        (["aten::add.out", [value(0), value(0)], {"out": value(0)}], "does not compile"),
        (["aten::add.str", ["sum", "sum"], {}], "does not compile"),
        (["aten::add.__class__", [], {}], "does not compile"),
        (["aten::as_strided", [value(0), [99], [99]], {}], "does not compile"),
        (["aten::multinomial", [value(0), 1], {}], "does not compile"),
        (["teletensor::run_compiled", [], {}], "does not compile"),
        (["aten::gelu", [value(0)], {"approximate": HOSTILE}], "not a word"),
        (["aten::gelu", [value(0)], {HOSTILE: 1}], "other keywords"),
        (["aten::gelu", [{"message": HOSTILE}], {}], "malformed"),
        (["aten::sum", [value(0)], {"dtype": {"constant": "load"}}], "not a constant"),
        (["aten::full", [[1], {"size": ["s1"]}], {}], "an expression has 's1'"),
        (["aten::full", [[1], {"size": [1, "add"]}], {}], "lacks an operand"),
        (["aten::full", [[1], 1], {"device": {"device": "cuda:1"}}], "malformed"),
        (["aten::add.Tensor", [value(0), 2**64], {}], "malformed"),
        (["aten::sin", [value(2)], {}], "no earlier value"),
        (["aten::cat", [[[value(0)]]], {}], "malformed"),
    ],
)
def test_a_node_that_is_not_plain_data_is_refused(node, words):
    with pytest.raises(wire.GraphError, match=words):
        parse(graph([node]))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" " * (wire.MAX_BYTES + 1), "over 32 MiB"),
        (b"[" * 10**6, "not JSON"),
        (b"9" * 10**5, "not JSON"),
        (json.dumps(EXAMPLE | {"version": 2}).encode(), "same version of teletensor"),
        (json.dumps(EXAMPLE | {"options": ["cpp.cxx"]}).encode(), "option is unknown"),
        (json.dumps(EXAMPLE | {"hints": [2] * 65}).encode(), "0 to 64"),
    ],
    ids=range(6),
)
def test_a_graph_has_bounds(data, words):
    with pytest.raises(wire.GraphError, match=words):
        wire.parse(data)


def places_in(source):
    keys = source if isinstance(source, dict) else range(len(source))
    for key in keys:
        yield source, key
        if isinstance(source[key], list | dict):
            yield from places_in(source[key])


def texts_in(argument):
    if isinstance(argument, list):
        return [text for each in argument for text in texts_in(each)]
    return [argument] if isinstance(argument, str) else []


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_graph_is_refused_or_gives_its_ops_only_known_words(seed):
    draw = random.Random(seed)
    scraps = [None, True, -1, 2**63, math.nan, "", "s0", "pow", HOSTILE, "\ud800", [], {}, [[]]]
    scraps += [holder[key] for holder, key in places_in(EXAMPLE)]
    accepted = 0
    for _ in range(1500):
        source = copy.deepcopy(EXAMPLE)
        for _ in range(draw.randint(1, 3)):
            holder, key = draw.choice(list(places_in(source)))
            if draw.random() < 0.2:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(draw.choice(scraps))
        data = bytearray(json.dumps(source).encode())
        if draw.random() < 0.2:
            data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            parsed = wire.parse(bytes(data))
        except wire.GraphError:
            continue
        accepted += 1
        for node in parsed.nodes:
            args = node.args[:-1] if node.name == "aten::_assert_async.msg" else node.args
            assert set(texts_in([*args, *node.kwargs.values()])) <= wire.vocabulary.WORDS
    assert accepted > 20


GRID = ["int64", [2, 3], [3, 1]]


@pytest.mark.parametrize(
    ("node", "index", "output", "lowest"),
    [
        (["aten::embedding", [value(0), value(1)], {}], INDEX, ROWS, 0),
        (["aten::index.Tensor", [value(0), [value(1)]], {}], INDEX, ROWS, -5),
        (["aten::gather", [value(0), 0, value(1)], {}], GRID, ROWS, 0),
        (["aten::scatter.value", [value(0), -2, value(1), 9], {}], GRID, TABLE, 0),
        (["aten::scatter_add", [value(0), 0, value(1), value(0)], {}], GRID, TABLE, 0),
    ],
)
def test_a_bad_index_is_made_harmless_and_named(node, index, output, lowest):
    source = graph([node], (TABLE, index), output)
    traced, table = trace(source), torch.randn(5, 3)
    for number in (lowest - 1, lowest, 4, 5, 2**62):
        indices = torch.full(index[1], number)
        result, verdict = run(traced, table, indices)
        if lowest <= number < 5:
            assert verdict == 0
            assert_close([result], parse(source).run([table, indices], [5], table.device))
        else:
            assert verdict == (1 << 36) + (1 << 35) + min(number, (1 << 35) - 1)


def test_an_index_that_pytorch_would_trust_is_kept_in_range():
    traced = trace(graph([["aten::_unsafe_index.Tensor", [value(0), [value(1)]], {}]]))
    table = torch.randn(5, 3)
    assert_close(run(traced, table, torch.tensor([99, -99])), (table[[4, 0]],))


def test_an_integers_division_by_zero_does_not_trap():
    nodes = [["aten::remainder.Tensor", [value(0), value(1)], {}]]
    module = trace(graph(nodes, (INDEX, INDEX), INDEX, ())).module
    assert [x.tolist() for x in module(torch.tensor([7, 7]), torch.tensor([4, 5]))] == [[3, 2], 0]
    assert module(torch.tensor([7, 7]), torch.tensor([4, 0]))[1] != 0


def test_what_a_trace_assumes_of_the_sizes_becomes_a_guard():
    other = ["float32", [["s1"], 3], [3, 1]]
    nodes = [["aten::add.Tensor", [value(0), value(1)], {}]]
    guards = json.loads(trace(graph(nodes, (TABLE, other), TABLE, (5, 5))).interface())["guards"]
    suited = [
        x for x in ((5, 5), (9, 9), (9, 5), (1, 1)) if all(sizes.evaluate(g, x) for g in guards)
    ]
    assert suited == [(5, 5), (9, 9)]


def test_a_result_of_another_shape_than_the_client_expects_is_refused():
    with pytest.raises(wire.GraphError, match="another shape"):
        trace(graph([["aten::sin", [value(0)], {}]]))
