"""Each recipe runs unedited under `teletensor run`, and on the CPU with no teletensor."""

import json
import os
import sys
from pathlib import Path

import pytest

import teletensor
from harness import eventually, metrics, run_program

RECIPES = Path(__file__).with_name("recipes.py")
NAMES = ["lightning", "diffusers", "trl", "sentence_transformers", "torchvision", "torch_geometric"]


@pytest.mark.parametrize("name", NAMES)
def test_the_server_trains_it_as_the_cpu_does(name, tmp_path, monkeypatch):
    for variable in ("TELETENSOR_TEST_LIBRARIES", "TELETENSOR_TEST_REFERENCES"):
        monkeypatch.setenv("PYTHONPATH", os.environ[variable], prepend=os.pathsep)

    def figures(launcher, device, link=""):
        output = run_program(*launcher, RECIPES, name, device, tmp_path / device, link=link)
        return json.loads(output.splitlines()[-1])

    expected = figures([sys.executable], "cpu")
    assert expected[3] < expected[0]
    with teletensor.local_server(metrics="127.0.0.1:0") as server:
        assert figures(["teletensor", "run"], "cuda", server.link) == pytest.approx(
            expected, abs=2e-3
        )
        eventually(lambda: metrics(server).get('ops_total{user="owner"}', 0) > 100)
