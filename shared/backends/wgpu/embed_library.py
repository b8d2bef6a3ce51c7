"""Writes the C++ that defines `library_text`, from the files of wgsl/."""

import sys
from pathlib import Path


def main() -> None:
    output, *inputs = map(Path, sys.argv[1:])
    texts = "".join(f'      R"embedded({path.read_text()})embedded"\n' for path in inputs)
    output.write_text(
        '#include "shared/backends/wgpu/shader/linker.h"\n\n'
        f"std::string_view teletensor::wgpu::library_text() {{\n  return\n{texts};\n}}\n"
    )


if __name__ == "__main__":
    main()
