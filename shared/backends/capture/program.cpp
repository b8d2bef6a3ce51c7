#include "shared/backends/capture/program.h"

#include "shared/ops/core/table.h"

namespace teletensor::capture {
namespace {

void check_view(const Layout& layout, const Place& place,
                const std::vector<std::uint64_t>& sizes_bytes) {
  ops::require_dtype(layout, kCoreDTypes, "a tensor");
  count_elements(layout.sizes());
  if (!place.slot) return ops::require(layout.extent_bytes() == 0, layout, " has no storage");
  ops::require(*place.slot < sizes_bytes.size(), "storage ", *place.slot,
               " is used before it is made");
  ops::require(layout.extent_bytes() > 0 && layout.fits(place.offset, sizes_bytes[*place.slot]),
               "the view ", layout, " lies outside storage ", *place.slot);
}

std::string describe(const Layout& layout, const Place& place) {
  if (!place.slot) return concat(layout);
  std::string text =
      concat("%", *place.slot, place.offset == 0 ? "" : concat("+", place.offset), " ", layout);
  return is_contiguous(layout.sizes(), layout.strides())
             ? text
             : concat(text, " by ", format_list(layout.strides()));
}

std::string describe(const std::vector<Argument>& arguments, const Step& step,
                     std::size_t& next_operand) {
  std::string text;
  for (const Argument& argument : arguments) {
    text += text.empty() ? "" : ", ";
    if (argument.kind == ArgumentKind::kList) {
      text += "[" + describe(argument.elements, step, next_operand) + "]";
    } else if (!takes_operand(argument)) {
      text += argument.describe();
    } else if (const auto& operand = step.operands[next_operand++]; argument.tensor) {
      text += describe(*argument.tensor, std::get<Place>(operand));
    } else {
      text += argument.kind == ArgumentKind::kReal ? concat(std::get<double>(operand))
                                                   : concat(std::get<std::int64_t>(operand));
    }
  }
  return text;
}

}  // namespace

void Program::check() const {
  std::vector<std::uint64_t> sizes_bytes;
  for (const Layout& input : inputs) {
    ops::require_dtype(input, kCoreDTypes, "an input");
    ops::require(input == contiguous_layout(input.dtype(), input.sizes()), "the input ", input,
                 " is not contiguous");
    sizes_bytes.push_back(input.extent_bytes());
  }
  for (const auto& constant : constants) sizes_bytes.push_back(constant->size());
  for (const Step& step : steps) {
    const ops::CheckedCall call = ops::check(*step.signature);
    const std::vector<const Argument*> arguments = step.signature->operand_arguments();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (const auto& tensor = arguments[i]->tensor)
        check_view(*tensor, std::get<Place>(step.operands[i]), sizes_bytes);
    }
    for (const Layout& output : call.outputs) sizes_bytes.push_back(output.extent_bytes());
  }
  for (const Output& output : outputs) check_view(output.layout, output.place, sizes_bytes);
}

std::string Program::to_string() const {
  std::ostringstream text;
  Slot next = 0;
  for (const Layout& input : inputs) text << "%" << next++ << " = input " << input << "\n";
  for (const auto& constant : constants)
    text << "%" << next++ << " = constant of " << format_bytes(constant->size()) << "\n";
  for (const Step& step : steps) {
    const std::size_t count = step.signature->outputs.size();
    for (std::size_t i = 0; i < count; ++i) text << "%" << next++ << (i + 1 < count ? ", " : " = ");
    std::size_t next_operand = 0;
    text << step.signature->op.substr(ops::kPrefix.size()) << "("
         << describe(step.signature->arguments, step, next_operand) << ")\n";
  }
  for (const Output& output : outputs)
    text << "return " << describe(output.layout, output.place) << "\n";
  return text.str();
}

}  // namespace teletensor::capture
