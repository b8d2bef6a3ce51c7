"""Starting a session, and each way in which that can fail."""

import socket
import ssl
import sys
import threading
import urllib.parse

import psutil
import pytest
import torch

import teletensor
from harness import BUILD, command, edited, eventually, gone, invite, parts, run_script, worker_of


def works(link):
    return torch.arange(4, device=teletensor.connect(link)).sum().item() == 6


def refusal(link, kind=teletensor.ConnectError):
    with pytest.raises(kind) as caught:
        teletensor.connect(link)
    return str(caught.value)


@pytest.mark.parametrize("form", [" {} ", '"{}"\r\n', "'{}'\n", "\ufeff<{}>", "\u201c{}\u201d"])
def test_a_pasted_link_works(device, shared_server, form):
    assert teletensor.connect(form.format(shared_server.link)) == device


def test_the_link_comes_from_the_environment(device, shared_server, monkeypatch):
    monkeypatch.setenv("TELETENSOR_SERVER", shared_server.link.upper())
    assert teletensor.connect() == device
    monkeypatch.delenv("TELETENSOR_SERVER")
    assert "TELETENSOR_SERVER" in refusal(None, teletensor.LinkError)


def test_ipv6_and_host_names(server):
    assert works(edited(server.link, host="localhost"))
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with teletensor.local_server(listen="[::1]:0") as ipv6:
        assert parts(ipv6.link).host == "[::1]"
        assert works(ipv6.link)


def test_each_refusal_has_its_own_message_and_none_has_the_token(server):
    link = parts(server.link)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        messages = {
            "no pin": refusal(server.link.partition("#")[0], teletensor.LinkError),
            "does not match the link's pin": refusal(edited(server.link, pin="0" * 64)),
            "wrong or was revoked": refusal(edited(server.link, token=link.token[::-1])),
            "connection refused": refusal(edited(server.link, port=unused.getsockname()[1])),
        }
    for cause, message in messages.items():
        assert cause in message
        assert "teletensor " in message or "operator" in message  # The remedy.
    assert works(server.link)
    everything = " ".join(messages.values()) + (server.state / "server.log").read_text()
    assert link.token not in everything
    assert link.token[::-1] not in everything


@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-OpenSSH\r\n"])
def test_a_port_that_is_something_else(shared_server, greeting):
    with socket.create_server(("127.0.0.1", 0)) as other:
        held = []

        def greet():
            held.append(other.accept()[0])
            held[0].sendall(greeting)

        threading.Thread(target=greet).start()
        assert "TLS failed" in refusal(edited(shared_server.link, port=other.getsockname()[1]))
        held[0].close()


def test_revoking_ends_the_users_sessions_and_links_only(server):
    link = invite(server.state, " Ana ")
    x = torch.ones(2, device=teletensor.connect(link))
    worker = worker_of(server)
    assert works(server.link)
    assert command("revoke", "ANA", "--state", server.state).returncode == 0
    eventually(lambda: gone(worker))
    with pytest.raises(teletensor.SessionEndedError, match="revoked"):
        x.cpu()
    assert "revoked" in refusal(link)
    assert works(server.link)


def test_only_tls_1_3_is_spoken(server):
    address = ("127.0.0.1", parts(server.link).port)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with context.wrap_socket(socket.create_connection(address)) as secure:
        assert secure.version() == "TLSv1.3"
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with socket.create_connection(address) as plain, pytest.raises(ssl.SSLError):
        context.wrap_socket(plain)
    with socket.create_connection(address, timeout=20) as plain:
        plain.sendall(b"GET /")
        assert not plain.recv(100).startswith(b"HTTP")
    assert works(server.link)


def test_idle_sockets_keep_nobody_out(server):
    address = ("127.0.0.1", parts(server.link).port)
    idle = [socket.create_connection(address, timeout=20) for _ in range(600)]
    assert works(server.link)
    for stranger in idle:
        with stranger:
            assert stranger.recv(1) == b""


def test_importing_changes_nothing_until_connect():
    program = """
        import threading, torch, psutil
        {}
        torch.manual_seed(0)
        x = torch.randn(3, requires_grad=True)
        x.square().sum().backward()
        print(x.grad, torch.accelerator.current_accelerator())
        print(torch._tensor_str._tensor_str.__name__)
        print(psutil.Process().num_threads(), torch.autograd.is_multithreading_enabled())
    """
    assert run_script(program.format("import teletensor")) == run_script(program.format(""))


def test_servers_may_come_after_a_backward_pass():
    output = run_script("""
        import torch

        def gradient(device):
            x = torch.ones(2, requires_grad=True)
            (x.to(device) * 3).sum().cpu().backward()
            return x.grad.sum().item()

        print(gradient("cpu"))
        import teletensor
        for _ in range(2):
            device = teletensor.connect(teletensor.local_server().link)
            print(device, gradient(device))
    """)
    assert output.split() == ["6.0", "remote:0", "6.0", "remote:1", "6.0"]


def test_safetensors_load_onto_the_device(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    path = tmp_path / "w.safetensors"
    safetensors.save_file({"w": torch.arange(6.0)}, path)
    moved = {name: w.to(device) for name, w in safetensors.load_file(path).items()}
    assert moved["w"].tolist() == [0, 1, 2, 3, 4, 5]


def test_local_server_explains_bad_settings():
    with pytest.raises(TypeError, match="no setting 'memroy'"):
        teletensor.local_server(memroy="1GiB")
    with pytest.raises(teletensor.Error, match="has no unit"):
        teletensor.local_server(memory="8")


def test_backward_passes_still_run_on_this_machines_own_gpu(shared_server):
    output = run_script(
        f"""
        import sys, torch, teletensor
        sys.path[:0] = {sys.path}
        from harness import fake_cuda
        device = teletensor.connect()
        with fake_cuda():
            layer = torch.nn.Linear(3, 2, device="cuda")
            x = torch.ones(4, 3, device="cuda", requires_grad=True)
            (layer(x) * layer(x)).sum().backward()
            (grad,) = torch.autograd.grad((x * x + x).cpu().sum(), x)
            print([(each.device.type, *each.shape) for each in (layer.weight.grad, grad)])
        y = torch.ones(2, device=device, requires_grad=True)
        print(torch.autograd.grad((y * y).sum(), y)[0].tolist())
        """,
        shared_server.link,
    )
    assert output.splitlines() == ["[('cuda', 2, 3), ('cuda', 4, 3)]", "[2.0, 2.0]"]


@pytest.mark.parametrize(
    "pasted",
    [
        "{}.".format,
        "({}),".format,
        "<{}>.".format,
        lambda link: link.replace("#", "%23"),
        lambda link: urllib.parse.quote(link, safe=""),
    ],
)
def test_a_link_that_came_through_a_sentence_or_a_browser_works(shared_server, device, pasted):
    assert teletensor.connect(pasted(shared_server.link)) == device


@pytest.mark.parametrize(
    ("seeding", "seed"),
    [
        ("torch.remote.manual_seed_all(12)", 12),
        ("torch.manual_seed(5); torch.remote.manual_seed(12)", 12),
        ("torch.remote.manual_seed_all(12); torch.manual_seed(5)", 5),
    ],
)
def test_the_last_seed_before_connect_counts(shared_server, seeding, seed):
    script = f"""
        import torch, teletensor
        {seeding}
        first = torch.rand(4, device=teletensor.connect())
        torch.manual_seed({seed})
        print(torch.equal(first, torch.rand_like(first)))
    """
    assert run_script(script, shared_server.link) == "True"


def test_a_slow_name_server_does_not_use_up_the_time_to_connect(shared_server, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(BUILD / "tests/libslow-lookup.so"))
    result = command("sessions", edited(shared_server.link, host="localhost"))
    assert (result.returncode, result.stderr) == (0, "looked up\n")


def test_a_worker_that_is_slow_to_answer_is_waited_for(server):
    (spare,) = psutil.Process(server.pid).children()
    spare.suspend()
    threading.Timer(5, spare.resume).start()
    assert torch.ones(1, device=teletensor.connect(server.link)).item() == 1
