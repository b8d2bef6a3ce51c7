"""What a new user runs first."""

import re

import pytest

from harness import ROOT, run_script


def test_the_readme_example(shared_server):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "round_trips=1" in run_script(source, shared_server.link)


@pytest.mark.pretrained
def test_the_demo_learns_on_the_server_that_it_is_given(server):
    output = run_script((ROOT / "examples/demo.py").read_text(), server.link)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 2
    assert "What crossed the wire" in output
    assert "of owner started" in (server.state / "server.log").read_text()
