"""The rocm image with Debian's ROCm, with no GPU."""

import os

import pytest

import images

pytestmark = [
    pytest.mark.timeout(300, func_only=True),
    pytest.mark.skipif(not os.environ.get("TELETENSOR_TEST_IMAGES"), reason="needs real images"),
]


@pytest.fixture(scope="module")
def image():
    if reason := images.why_no_buildah():
        pytest.skip(reason)
    with images.Buildah() as buildah:
        yield buildah.build("rocm", "--build-arg=ROCM=debian")


def test_without_the_devices_it_exits_with_the_remedy(image):
    code, output = images.run(image, "serve")
    assert code != 0
    assert "--device /dev/kfd --device /dev/dri" in output


def test_with_device_files_it_has_every_library_and_asks_hip(image, tmp_path):
    (tmp_path / "empty").touch()
    flags = ["--bind", tmp_path / "empty", "/dev/kfd"]
    flags += ["--bind", tmp_path / "empty", "/dev/dri/renderD128"]
    code, output = images.run(image, "doctor", *flags)
    assert code != 0
    assert "HIP finds no GPU" in output
