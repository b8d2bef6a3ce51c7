import os
import shutil

import pytest

import clusters
import images
import network


@pytest.fixture(scope="session")
def make_cluster(tmp_path_factory):
    """On the Dockerfile's images for `./dev test containers`, and otherwise on this checkout."""
    real = os.environ.get("TELETENSOR_TEST_IMAGES")
    if real and clusters.has_engine():
        clusters.Compose.build()
        yield clusters.Compose
        return
    if not (network.available() and shutil.which("bwrap") and shutil.which("docker-compose")):
        needs = "needs iproute2, bubblewrap, docker-compose and user namespaces"
        (pytest.fail if real else pytest.skip)(needs)
    if real and (reason := images.why_no_buildah()):
        pytest.fail(reason)
    with images.Buildah() as buildah:
        build = buildah.build if real else images.checkout_as_image
        built = {target: build(target) for target in ("cpu", "client")}
        yield lambda: clusters.Bubblewrap(built, tmp_path_factory.mktemp("cluster"))
