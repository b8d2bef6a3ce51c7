"""The wgpu image, with no GPU, and with this environment's software driver in place of one."""

import json
import os
import sys

import pytest

import images
from images import run

pytestmark = [
    pytest.mark.timeout(300, func_only=True),
    pytest.mark.skipif(not os.environ.get("TELETENSOR_TEST_IMAGES"), reason="needs real images"),
]


@pytest.fixture(scope="module")
def image():
    if reason := images.why_no_buildah():
        pytest.skip(reason)
    with images.Buildah() as buildah:
        yield buildah.build("wgpu")


def test_without_a_gpu_it_exits_with_the_remedy(image):
    code, output = run(image, "serve")
    assert code != 0
    assert "finds no adapter" in output


def test_with_a_driver_an_op_runs_in_the_sandbox(image, tmp_path):
    driver = {"api_version": "1.4.0", "library_path": "/usr/src/lib/libvulkan_lvp.so"}
    (tmp_path / "lvp.json").write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    flags = ["--ro-bind", sys.prefix, "/usr/src", "--ro-bind", tmp_path, "/usr/share/vulkan/icd.d"]
    code, output = run(image, "doctor", *flags)
    assert code == 0, output
    assert "seccomp" in output
    assert "C++ clients on wgpu:0: an op runs" in output
