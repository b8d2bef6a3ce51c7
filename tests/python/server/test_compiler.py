"""A server's compiler: what it makes, keeps and may do. The tests share its few real graphs."""

import copy
import json
import os
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import teletensor
from harness import ON_GPU, command, cost_of, eventually, invite, run_script, status
from teletensor import _C
from teletensor._compiling.running import Part

DEVICES = os.environ.get("TELETENSOR_TEST_DEVICES", "cpu:1")
CLOSE = {"rtol": 1e-2, "atol": 1e-2} if ON_GPU else {"rtol": 1e-4, "atol": 1e-5}

pytestmark = pytest.mark.filterwarnings("error:torch.compile will bring no speed")

# It has a symbol, and an op that the library can call only by name.
VECTOR = ["float32", [["s0"]], [1]]
GRAPH = {
    "hints": [4],
    "version": 1,
    "options": [],
    "inputs": [VECTOR],
    "nodes": [
        ["aten::reshape", [{"value": 0}, [-1, 1, 1]], {}],
        ["aten::linalg_matrix_exp", [{"value": 1}], {}],
        ["aten::reshape", [{"value": 2}, [-1]], {}],
        ["aten::add.Tensor", [{"value": 3}, {"size": ["s0"]}], {}],
    ],
    "outputs": [[4, VECTOR]],
}


def graph_on_the_cpu(x):
    return x.exp() + len(x)


@pytest.fixture(scope="module")
def compiling_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        with teletensor.local_server(DEVICES, threads=2) as server:
            yield server


@pytest.fixture
def device(compiling_server):
    device = teletensor.connect(compiling_server.link)
    yield device
    torch.remote.synchronize(device)


def text_of(source):
    """As a client writes it, so that the cache knows it."""
    return json.dumps(source, separators=(",", ":"))


def compiled(device, source=GRAPH):
    data = torch.frombuffer(bytearray(text_of(source).encode()), dtype=torch.uint8)
    return _C.CompiledGraph(data.to(device))


def kept_graphs(server, user="owner"):
    return sorted((server.state / "kernels" / user / "graphs").glob("*.graph"))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 16)
        self.heads = nn.Linear(16, 48)
        self.register_buffer("total", torch.zeros(16))

    def forward(self, words):
        heads = self.heads(self.table(words)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        read = functional.scaled_dot_product_attention(*heads, is_causal=True)
        read = functional.layer_norm(read.transpose(1, 2).flatten(2), (16,))
        self.total += read.detach().mean((0, 1))
        return read, read[:, -1], functional.dropout(torch.ones_like(read), 0.5)


@pytest.fixture(scope="module")
def reader(compiling_server):
    """On the CPU, on the server, and that one compiled."""
    torch.manual_seed(0)
    local = Reader()
    remote = copy.deepcopy(local).to(teletensor.connect(compiling_server.link))
    return local, remote, torch.compile(remote, dynamic=True, fullgraph=True)


def test_both_passes_are_compiled_once_for_any_sizes(compiling_server, device, reader):
    local, remote, run = reader

    def step(model, words):
        read, last, _ = model(words)
        (read[..., 0].sum() + last.exp().sum()).backward()
        return read, last

    for shape in ((300, 70), (90, 50)):
        words = torch.randint(11, shape)
        expected, results = step(local, words), []
        cost = cost_of(device, lambda w=words, r=results: r.extend(step(run, w.to(device))))
        assert_close(results, list(expected), check_device=False, **CLOSE)
        assert results[1].untyped_storage() is results[0].untyped_storage()
    assert cost.round_trips == 0
    assert cost.ops < 20
    for ours, theirs in zip(remote.parameters(), local.parameters(), strict=True):
        assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-2, atol=1e-2)
    assert_close(remote.total.cpu(), local.total, **CLOSE)


def test_random_numbers_follow_the_clients_generator(device, reader):
    words = torch.zeros(90, 50, dtype=torch.long, device=device)
    torch.manual_seed(1)
    first, second = (reader[2](words)[2].cpu() for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(reader[2](words)[2].cpu(), first)
    assert set(first.unique().tolist()) == {0, 2}
    assert 0.45 < (first != second).float().mean() < 0.55


def test_a_graph_can_capture_a_compiled_call(device, reader):
    local, _, run = reader
    words = torch.zeros(90, 50, dtype=torch.long, device=device)
    run(words)
    graph = torch.remote.Graph()
    with torch.remote.graph(graph):
        read, _, mask = run(words)
    masks = []
    for fresh in torch.randint(11, (2, 90, 50)):
        words.copy_(fresh)
        graph.replay()
        assert_close(read.cpu(), local(fresh)[0], **CLOSE)
        masks.append(mask.cpu())
    assert not torch.equal(*masks)


def test_a_bad_index_is_a_failed_op_that_changes_nothing(device, reader):
    _, remote, run = reader
    words = torch.zeros(300, 70, dtype=torch.long)  # Enough for a kernel to use its threads.
    words[200, 3] = 11
    before = remote.total.cpu()
    read = run(words.to(device))[0]
    with pytest.raises(IndexError, match=r"index 11 is out of bounds .*embedding with size 11"):
        torch.remote.synchronize(device)
    with pytest.raises(IndexError, match="has no values"):
        read.cpu()
    assert torch.equal(remote.total.cpu(), before)
    assert run(words.clamp(max=10).to(device))[0].isfinite().all()


def test_compiled_code_gets_only_the_tensors_that_it_was_made_for(device):
    graph, x = compiled(device), torch.rand(6) + 1
    assert_close(graph.run([x.to(device)], [6])[0].cpu(), graph_on_the_cpu(x), **CLOSE)
    assert graph.run([x.to(device)], [7]) is None
    assert not graph.suits([1])


def test_sizes_that_the_code_does_not_suit_get_code_of_their_own(device):
    text = text_of({key: each for key, each in GRAPH.items() if key != "hints"})
    part = Part(text, GRAPH["hints"], device)
    for size in (6, 1):
        x = torch.rand(size) + 1
        (result,) = part([x.to(device)], [size])
        assert_close(result.cpu(), graph_on_the_cpu(x), **CLOSE)
        assert cost_of(device, lambda x=result, n=size: part([x], [n])).ops == 1


def test_a_refused_graph_costs_the_session_nothing(device):
    hostile = GRAPH | {"nodes": [["aten::from_file", ["/etc/passwd"], {}]]}
    with pytest.raises(_C.CompileError, match="does not compile 'aten::from_file'"):
        compiled(device, hostile)
    with pytest.raises(_C.CompileError, match=r"at most 32\.0 MiB"):
        _C.CompiledGraph(torch.zeros(33 << 20, dtype=torch.uint8, device=device))
    assert compiled(device).suits([4])


def test_a_graph_that_has_no_remote_tensor_is_still_inductors_own(device):
    source = torch._inductor.utils.get_code(torch.compile(torch.mm), torch.eye(2), torch.eye(2))
    assert "extern_kernels.mm" in source[0]


# A stand-in for Python that speaks the helper's protocol, and then does as it is told.
FAKE = """\
#!{python}
import os, socket, struct, subprocess, sys, time
def send(*parts):
    body = b"".join(struct.pack("<Q", len(x)) + x.encode() for x in parts)
    os.write(0, struct.pack("<Q", len(body)) + body)
if sys.argv[-1] == "toolchain":
    send(sys.prefix, sys.base_prefix, {folder!r})
    sys.exit()
send()
os.read(0, 1 << 20)
{body}
time.sleep(1000)
"""


def fake_compiler(folder, body):
    path = folder / "python"
    path.write_text(
        FAKE.format(python=sys.executable, folder=str(folder), body=textwrap.dedent(body))
    )
    path.chmod(0o755)
    return path


def helpers_of(server):
    family = psutil.Process(server.pid).children(recursive=True)
    return [each for each in family if each.name() != "teletensor"]


def test_a_users_graphs_are_kept_for_that_user_alone(compiling_server, device, tmp_path):
    known = kept_graphs(compiling_server)
    compiled(device)
    assert set(known) <= set(kept_graphs(compiling_server))
    python = fake_compiler(tmp_path, "send('it was asked to compile')")
    with teletensor.local_server(DEVICES, threads=2, compiler=python) as server:
        folder = server.state / "kernels/owner/graphs"
        folder.mkdir(parents=True)
        for path in kept_graphs(compiling_server):
            (folder / path.name).write_bytes(path.read_bytes())
        own = teletensor.connect(server.link)
        (result,) = compiled(own).run([torch.ones(3, device=own)], [3])
        assert_close(result.cpu(), graph_on_the_cpu(torch.ones(3)), **CLOSE)
        with pytest.raises(_C.CompileError, match="asked to compile"):
            compiled(teletensor.connect(invite(server.state, "ana")))
        for path in kept_graphs(server):
            path.write_bytes(path.read_bytes()[:-9] + b"a damage!")
        with pytest.raises(_C.CompileError, match="asked to compile"):
            compiled(own)
        assert command("cache", "clear", "--state", server.state).returncode == 0
        assert kept_graphs(server) == []


def test_the_cache_drops_the_graphs_that_were_used_longest_ago(tmp_path):
    body = """
        while True:
            send("{}", "x" * 400_000, "")
            os.read(0, 1 << 20)
    """
    python = fake_compiler(tmp_path, body)
    with teletensor.local_server(DEVICES, compiler=python, cache="1MiB") as server:
        device, names = teletensor.connect(server.link), {}
        for hint in (2, 3, 2, 4):
            before = set(kept_graphs(server))
            with pytest.raises(_C.CompileError, match="interface can't be read"):
                compiled(device, GRAPH | {"hints": [hint]})
            names.setdefault(hint, set(kept_graphs(server)) - before)
        assert set(kept_graphs(server)) == names[2] | names[4]


@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        ("os.abort()", {}, r"its compiler crashed \(aborted\)"),
        ("subprocess.Popen(['sleep', '1000'])", {"compile_time": "2s"}, "took over 2 s; ask"),
        ("held = b'x' * (150 << 20)", {"compile_memory": "100MiB"}, "over 100.0 MiB of memory"),
        ("os.write(0, b'\\xff' * 8)", {}, "over the limit of 128.0 MiB"),
        (None, {"compiler": "/no/such/python"}, "can't run /no/such/python.*set its `compiler`"),
    ],
)
def test_a_compiler_that_fails_costs_only_the_speed(tmp_path, monkeypatch, body, settings, words):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    settings = {"compiler": fake_compiler(tmp_path, body or "")} | settings
    with teletensor.local_server(DEVICES, **settings) as server:
        device = teletensor.connect(server.link)
        run = torch.compile(lambda x: (x + 1).square())
        with pytest.warns(UserWarning, match=words):
            assert run(torch.ones(2, device=device)).tolist() == [4, 4]
        assert run(torch.zeros(2, device=device)).tolist() == [1, 1]
        assert helpers_of(server) == []
        assert list((tmp_path / "scratch").glob("teletensor-compiler-*")) == []


def test_an_interrupted_compile_leaves_a_working_session_and_ends_with_it(tmp_path):
    script = """
        import signal, torch, teletensor
        device = teletensor.connect()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(2)
        try:
            teletensor._C.CompiledGraph(torch.zeros(1, dtype=torch.uint8, device=device))
        except KeyboardInterrupt:
            print(torch.ones(2, device=device).sum().item())
    """
    with teletensor.local_server(DEVICES, compiler=fake_compiler(tmp_path, "")) as server:
        assert run_script(script, server.link) == "2.0"
        eventually(lambda: status(server.state)["sessions"] == [] and helpers_of(server) == [])


def test_the_compiler_is_confined(tmp_path_factory, monkeypatch):
    outside = tmp_path_factory.mktemp("outside") / "diary"
    outside.write_text("private")
    monkeypatch.setenv("A_TOKEN", "secret")
    folder = tmp_path_factory.mktemp("compiler")
    body = f"""
        state = open({str(folder / "state")!r}).read()
        attempts = {{
            "own folder": lambda: open("notes", "w"),
            "programs": lambda: subprocess.run(["true"], check=True),
            "key": lambda: open(state + "/server.key"),
            "cache": lambda: open(state + "/kernels/owner/graphs/planted.graph", "w"),
            "other files": lambda: open({str(outside)!r}),
            "its toolchain": lambda: open(__file__, "a"),
            "secrets": lambda: os.environ["A_TOKEN"],
            "signals": lambda: os.kill(os.getppid(), 0),
            "leaving": lambda: subprocess.run(["true"], start_new_session=True),
            "sockets": socket.socket,
        }}
        allowed = []
        for name, attempt in attempts.items():
            try:
                attempt()
                allowed.append(name)
            except (PermissionError, KeyError):
                pass
        send(",".join(allowed))
    """
    with teletensor.local_server(DEVICES, compiler=fake_compiler(folder, body)) as server:
        if "Landlock" not in status(server.state)["isolation"]:
            pytest.skip("this kernel lacks Landlock")
        (folder / "state").write_text(str(server.state))
        with pytest.raises(_C.CompileError) as refusal:
            compiled(teletensor.connect(server.link))
    assert str(refusal.value) == "own folder,programs" + ",sockets" * ON_GPU


@pytest.mark.parametrize(
    ("flags", "variables", "line"),
    [
        ([], {}, f"ok      torch.compile: graphs are compiled by {Path(sys.executable).parent}"),
        (["--compiler=off"], {}, "warning torch.compile: graphs will run uncompiled, since its op"),
        ([], {"CXX": "no-such-c++"}, "since it has no C++ compiler, no-such-c++; install one"),
        ([], {"CXX": "false"}, "false fails"),
    ],
)
def test_doctor_says_whether_the_server_can_compile(tmp_path, monkeypatch, flags, variables, line):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    result = command("doctor", "--devices=cpu:1", "--state", tmp_path, *flags)
    assert result.returncode == 0
    assert line in result.stdout
