"""A client and a server whose PyTorch is three minor versions apart."""

import contextlib
import textwrap

import pytest

from harness import serving

pytestmark = pytest.mark.timeout(600, func_only=True)

TRAINING = """
    import copy, torch, teletensor
    from torch import nn
    device = teletensor.connect()
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2),
        nn.TransformerEncoderLayer(16, 4, 32, dropout=0, batch_first=True),
        nn.Flatten(), nn.Linear(128, 10),
    )
    x, y = torch.randn(16, 3, 10, 10), torch.randint(10, (16,))
    results = []
    for where in ("cpu", device):
        moved = copy.deepcopy(model).to(where)
        optimizer = torch.optim.SGD(moved.parameters(), lr=0.01, momentum=0.9)
        results.append([])
        for _ in range(5):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(moved(x.to(where)), y.to(where))
            loss.backward()
            optimizer.step()
            results[-1].append(loss.item())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    print(torch.__version__[:4], teletensor.stats(device).ops > 200)
"""


@contextlib.contextmanager
def link_to(place, state):
    with serving(state, "--listen=127.0.0.1:0", before=place.enter) as server:
        yield server.stdout.readline().strip()


@pytest.mark.parametrize("client", ["2.13", "2.16"])
def test_training_matches_the_clients_cpu(from_wheel, from_git, client, tmp_path):
    laptop, box = (from_wheel, from_git) if client == "2.16" else (from_git, from_wheel)
    with link_to(box, tmp_path) as link:
        assert laptop.python(textwrap.dedent(TRAINING), TELETENSOR_SERVER=link) == f"{client} True"


def test_an_op_that_the_server_lacks_is_refused_alone(from_wheel, from_git, tmp_path):
    source = """
        import torch, teletensor
        x = 4 * torch.eye(2, device=teletensor.connect())
        try:
            torch.cholesky(x).cpu()
        except NotImplementedError as error:
            print(error)
        print(torch.linalg.cholesky(x).tolist())
    """
    with link_to(from_wheel, tmp_path) as link:
        output = from_git.python(textwrap.dedent(source), TELETENSOR_SERVER=link)
    assert "aten::cholesky" in output
    assert "PyTorch 2.16" in output
    assert output.endswith("[[2.0, 0.0], [0.0, 2.0]]")
