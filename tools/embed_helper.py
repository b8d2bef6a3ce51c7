"""Writes the C++ that defines what server/compiler/helper_files.h declares."""

import json
import sys
from pathlib import Path


def main() -> None:
    output, torch_version, python, pulling, *inputs = sys.argv[1:]
    script = f'R"embedded({Path(pulling).read_text()})embedded"'
    files = "".join(
        f'      {{"{path.name}", R"embedded({path.read_text()})embedded"}},\n'
        for path in map(Path, inputs)
    )
    Path(output).write_text(
        '#include "server/compiler/helper_files.h"\n\n'
        "namespace teletensor::server {\n\n"
        f"std::vector<HelperFile> helper_files() {{\n  return {{\n{files}  }};\n}}\n\n"
        f"std::string_view pulling_script() {{ return {script}; }}\n\n"
        f"std::string_view built_for_torch() {{ return {json.dumps(torch_version)}; }}\n\n"
        f"std::string_view built_with_python() {{ return {json.dumps(python)}; }}\n\n"
        "}  // namespace teletensor::server\n"
    )


if __name__ == "__main__":
    main()
