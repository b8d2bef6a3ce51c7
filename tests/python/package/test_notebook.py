"""In a real Jupyter kernel."""

import pytest

from harness import command, through_relay

manager = pytest.importorskip("jupyter_client.manager")


@pytest.fixture
def kernel():
    owner, client = manager.start_new_kernel(startup_timeout=120)

    def cell(source, interrupt=False):
        """What it printed, or else the name of its exception."""
        printed = []

        def on_output(message):
            content = message["content"]
            shown = content.get("data", {}).get("text/html")
            printed.append(f"{shown}\n" if shown else content.get("text", ""))
            if interrupt and "started" in printed[-1]:
                owner.interrupt_kernel()

        reply = client.execute_interactive(source, output_hook=on_output, timeout=120)["content"]
        return reply.get("ename") or "".join(printed).strip()

    yield cell
    client.stop_channels()
    owner.shutdown_kernel(now=True)


def test_a_session_outlives_an_interrupt_and_an_ended_one_is_replaced(server, kernel):
    connect = f"device = teletensor.connect({server.link!r}); print(device)"
    assert kernel(f"import torch, teletensor; {connect}") == "remote:0"
    assert kernel("x = torch.eye(600, device=device)") == ""
    loop = "print('started', flush=True)\nwhile True: (x @ x).sum().item()"
    assert kernel(loop, interrupt=True) == "KeyboardInterrupt"
    assert kernel(f"{connect}; print(x.sum().item())") == "remote:0\n600.0"
    assert command("kick", "all", "--state", server.state).returncode == 0
    assert kernel("x.cpu()") == "SessionEndedError"
    assert kernel(f"{connect}; print(torch.ones(2, device=device).sum().item())") == "remote:0\n2.0"
    with_table = "with teletensor.explain():\n    torch.ones(1, device=device).item()"
    assert ":2: torch.ones(1, device=device).item()" in kernel(with_table)


def test_only_a_long_upload_has_a_progress_bar(server, kernel):
    _, link = through_relay(server.link, mbit=200)
    assert kernel(f"import torch, teletensor; device = teletensor.connect({link!r})") == ""
    assert kernel("_ = torch.rand(1000).to(device).sum().item()") == ""
    model = "torch.nn.Sequential(*(torch.nn.Linear(2500, 2500, bias=False) for _ in range(4)))"
    *earlier, last = kernel(f"_ = {model}.to(device)").splitlines()
    assert "of 100 MB" in earlier[0]
    assert "s left" in earlier[0]
    assert last.startswith('<progress value="100000000" max="100000000">')
