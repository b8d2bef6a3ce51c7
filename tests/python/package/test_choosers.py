"""After `connect`, a library that picks its own device picks the server's.

The patches last, so each test has a process of its own.
"""

import os
import subprocess
import textwrap

import pytest

import teletensor
from harness import run_script

MODEL = """
    import tempfile, torch, teletensor, transformers
    folder = tempfile.TemporaryDirectory()
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    data = [{"input_ids": [1, 2], "labels": [1, 2]}]
    def arguments(**more):
        return transformers.TrainingArguments(folder.name, max_steps=1, disable_tqdm=True, **more)
    def train(arguments):
        transformers.Trainer(model, arguments, train_dataset=data).train()
"""
PROGRAMS = {
    "Trainer": "teletensor.connect(); train(arguments())",
    "arguments first": "early = arguments(); teletensor.connect(); train(early)",
    "Accelerator": """
    import accelerate
    accelerate.Accelerator()
    teletensor.connect()
    accelerate.Accelerator().prepare(model)""",
    "pipeline": """
    teletensor.connect()
    class Echo(transformers.Pipeline):
        _sanitize_parameters = lambda self: ({}, {}, {})
        preprocess = _forward = postprocess = None
    Echo(model)""",
    "device_map": """
    model.save_pretrained(folder.name)
    teletensor.connect()
    model = transformers.AutoModel.from_pretrained(folder.name, device_map="auto")""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_picks_the_server(shared_server, name):
    output = run_script(f"{MODEL}    {PROGRAMS[name]}\n    print(model.device)", shared_server.link)
    assert output.endswith("remote:0")


def test_a_program_that_asks_for_the_cpu_gets_it_and_nothing_is_renamed(shared_server):
    program = """
    teletensor.connect()
    train(arguments(use_cpu=True))
    print(model.device, torch.ones(1, device="remote").is_cuda)
    """
    assert run_script(MODEL + program, shared_server.link).endswith("cpu False")


LIGHTNING = """
    import sys, lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * batch.sum()

        def on_train_end(self):
            sys.stdout.write(f"{self.weight.device} {self.weight.item()}\\n")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    batches = torch.utils.data.DataLoader([1.0, 3.0])
    lightning.Trainer(max_epochs=1, barebones=True).fit(Model(), batches)
"""


@pytest.fixture
def lightning(monkeypatch):
    if not (folder := os.environ.get("TELETENSOR_TEST_REFERENCES")):
        pytest.skip("./dev test installs Lightning")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ.get('PYTHONPATH', '')}:{folder}")


@pytest.mark.usefixtures("lightning")
def test_lightning_picks_the_server(shared_server):
    program = "\n    import teletensor; teletensor.connect()" + LIGHTNING
    assert run_script(program, shared_server.link) == "remote:0 -4.0"


@pytest.mark.usefixtures("lightning")
def test_lightnings_own_ranks_train_together_under_run(tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(LIGHTNING))
    with teletensor.local_server(2) as server:
        result = subprocess.run(
            ["teletensor", "run", script],
            env=os.environ | {"TELETENSOR_SERVER": server.link},
            capture_output=True,
            text=True,
            timeout=200,
        )
    assert sorted(result.stdout.splitlines()) == ["remote:0 -2.0", "remote:1 -2.0"], result.stderr
