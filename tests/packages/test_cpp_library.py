"""`./dev install`, and the guide's commands with the system's compiler and nothing of ./dev."""

import re

import pytest

from harness import ROOT, run_program, serving
from places import Place

pytestmark = pytest.mark.timeout(3600)
GUIDE = (ROOT / "docs/cpp.md").read_text()
PRODUCT = """
    #include <teletensor/teletensor.h>
    #include <iostream>
    namespace tt = teletensor;
    int main() {
      const tt::Tensor x = tt::Tensor::from<float>({0.5}, tt::Device::cpu()).expand({256, 256});
      std::cout << tt::mean(tt::matmul(x + x, x + x)).item<float>();
    }
"""


def test_it_builds_and_runs_a_program_on_its_own_server_and_on_the_tuned_backend(tmp_path):
    install, *build = re.search(r"```sh\n(.*?)```", GUIDE, re.DOTALL)[1].splitlines()
    run_program(*install.replace("~", str(tmp_path)).split(), seconds=3600)
    place = Place(tmp_path)

    def outcome(source, **variables):
        (tmp_path / "main.cpp").write_text(source)
        return place.run(
            "bash", "-ec", "\n".join([*build, "./a.out"]), HOME=str(tmp_path), **variables
        )

    assert outcome(PRODUCT) == "256"
    program = tmp_path / ".local/bin/teletensor"
    with serving(
        tmp_path / "state", "--listen=127.0.0.1:0", program=program, before=place.enter
    ) as server:
        example = re.search(r"```cpp\n(.*?)```", GUIDE, re.DOTALL)[1]
        assert "[2, 4, 6]" in outcome(example, TELETENSOR_SERVER=server.stdout.readline().strip())
