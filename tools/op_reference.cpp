// Prints docs/ops.md from the table of core ops.

#include <iostream>

#include "shared/ops/core/table.h"

using namespace teletensor;

namespace {

constexpr const char* kIntroduction = R"(# Op reference

These are the core ops: what a backend implements, what crosses the wire as `core::NAME`, and what a
printed graph shows. The [C++ functions](cpp.md#ops) are made of them and of views. This page is
generated from `shared/ops/core` by `./dev run build/tools/op-reference > docs/ops.md`.

| Argument type | Meaning |
| --- | --- |
| `data`, `data?`, `data[]` | A tensor of the op's dtype; one or none; a list of them |
| `value` | That, or a number |
| `target` | That, which the op overwrites |
| `tensor`, `tensor?` | A tensor of some other dtype; one or none |
| `number` | It may change between calls of one signature |
| `int`, `int[]`, `bool`, `dtype` | Constants |

Inputs may have any strides, and results are contiguous. An op with no `data` takes its dtype from its
`dtype` argument.
)";

std::string names_of(DTypes dtypes) {
  if (dtypes == kCoreDTypes) return "all";
  if (dtypes == kNumbers) return "float, integer";
  if (dtypes == kBits) return "integer, bool";
  if (dtypes == kIntegers) return "integer";
  return dtypes == kFloats ? "float" : ops::describe(dtypes);
}

template <class... Ops>
void print(std::string_view title, ops::OpList<Ops...> /*ops*/) {
  std::cout << "\n## " << title << "\n\n| Op | Dtypes | Result |\n| --- | --- | --- |\n";
  for (const ops::OpInfo& op : {Ops::info...}) {
    std::string summary;
    for (const char c : op.summary)
      summary += c == '*' || c == '<' ? std::string{'\\', c} : std::string{c};
    std::cout << "| `" << op.name << "(" << op.parameters << ")` | " << names_of(op.dtypes) << " | "
              << summary << " |\n";
  }
}

}  // namespace

int main() {
  std::cout << kIntroduction;
  print("Creation and conversion", ops::kCreationOps);
  print("Elementwise", ops::kUnaryOps + ops::kBinaryOps);
  print("Along axes", ops::kReductionOps);
  print("Indexing", ops::kIndexingOps);
  print("Products, norms and transforms", ops::kNeuralOps);
  print("Windows", ops::kWindowOps);
}
