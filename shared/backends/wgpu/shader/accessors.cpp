#include "shared/backends/wgpu/shader/accessors.h"

#include <functional>

#include "shared/backends/wgpu/shader/linker.h"

namespace teletensor::wgpu {
namespace {

// In these texts NAME stands for the tensor, and TYPE for the type of its values.
std::string filled_in(std::string text, std::string_view name, std::string_view type, int width) {
  text = replaced(std::move(text), "PACK", concat("array<TYPE, ", width, ">"));
  return replaced(replaced(std::move(text), "NAME", name), "TYPE", type);
}

std::string joined(int count, const std::function<std::string(int)>& part) {
  std::string text;
  for (int i = 0; i < count; ++i) text += part(i);
  return text;
}

// A binding is an array of units. One unit is a pack, an element, or a word of narrow elements.
class Writer {
 public:
  Writer(const Binding& binding, Placement placement, const AccessorSettings& settings)
      : binding_(binding),
        placement_(placement),
        settings_(settings),
        bits_(8 * int(binding.array.size_bytes())),
        per_unit_(placement.is_vector ? 4 : std::max(32 / bits_, 1)),
        words_(per_unit_ * bits_ / 32),
        // Two threads may write neighbours in one word.
        is_atomic_(binding.writes && bits_ < 32 && !placement.is_vector) {}

  std::string write() const {
    const std::string text = declare_pages() + (placement_.is_vector ? vectors() : elements());
    return replaced(text, "DTYPE", concat(binding_.array.dtype));
  }

 private:
  std::string unit_type() const { return words_ == 1 ? "u32" : concat("vec", words_, "u"); }
  std::string mask() const { return concat((std::uint64_t{1} << std::min(bits_, 32)) - 1, "u"); }

  std::string declare_pages() const {
    return joined(int(placement_.pages), [&](int page) {
      return concat("@group(0) @binding(", settings_.first_binding + page, ") var<storage, ",
                    binding_.writes ? "read_write" : "read", "> NAME_", page, ": array<",
                    is_atomic_ ? "atomic<u32>" : unit_type(), ">;\n");
    });
  }

  // The statement, with UNIT as the unit of element `i`.
  std::string on_unit(const std::string& statement) const {
    const std::string start = concat("let unit = u32(p.NAME_start + i) / ", per_unit_, "u; ");
    if (placement_.pages == 1) return start + replaced(statement, "UNIT", "NAME_0[unit]");
    const std::uint64_t per_page = settings_.page_bytes / 4 / words_;
    const std::string cases = joined(int(placement_.pages), [&](int page) {
      return concat(page == 0 ? "default" : concat("case ", page, "u"), ": { ",
                    replaced(statement, "UNIT", concat("NAME_", page, "[unit % ", per_page, "u]")),
                    " } ");
    });
    return concat(start, "switch unit / ", per_page, "u { ", cases, "}");
  }

  std::string load() const {
    return concat("fn NAME_load(i: i32) -> ", unit_type(), " { ",
                  on_unit(is_atomic_ ? "return atomicLoad(&UNIT);" : "return UNIT;"), " }\n");
  }

  std::string elements() const {
    const std::string shift = concat("(u32(p.NAME_start + i) % ", per_unit_, "u * ", bits_, "u)");
    const std::string bits = bits_ == 64
                                 ? "NAME_load(i)"
                                 : concat("Bits((NAME_load(i) >> ", shift, ") & ", mask(), ", 0u)");
    const std::string store =
        !is_atomic_ ? concat("UNIT = bits", bits_ == 64 ? ";" : ".x;")
                    : concat("atomicAnd(&UNIT, ~(", mask(), " << ", shift,
                             ")); atomicOr(&UNIT, (bits.x & ", mask(), ") << ", shift, ");");
    const auto member = [&](int k) {
      return k == 0 || binding_.packing.step == 0 ? "i"
                                                  : concat("i + (", k, " * p.NAME_pack_step)");
    };
    const int width = settings_.width;
    return concat(
        load(), "fn NAME(i: i32) -> TYPE { return decode_DTYPE(", bits, "); }\n",
        "fn set_NAME(i: i32, value: TYPE) { let bits = encode_DTYPE(value); ", on_unit(store),
        " }\nfn NAME_pack(i: i32) -> PACK { return PACK(",
        joined(width, [&](int k) { return concat("NAME(", member(k), "), "); }),
        "); }\nfn set_NAME_pack(i: i32, pack: PACK) { ",
        joined(width, [&](int k) { return concat("set_NAME(", member(k), ", pack[", k, "]); "); }),
        "}\n");
  }

  std::string vectors() const {
    const int per_word = 32 / bits_;
    const std::string members = joined(4, [&](int k) {
      const std::string word = words_ == 1 ? "whole" : concat("whole[", k / per_word, "]");
      return concat("decode_DTYPE(Bits((", word, " >> ", k % per_word * bits_, "u) & ", mask(),
                    ", 0u)), ");
    });
    const std::string words = joined(4, [&](int k) {
      return concat("((encode_DTYPE(pack[", k, "]).x & ", mask(), ") << ", k % per_word * bits_,
                    "u)", (k + 1) % per_word == 0 ? ", " : " | ");
    });
    return concat(load(), "fn NAME_pack(i: i32) -> PACK { let whole = NAME_load(i); return PACK(",
                  members, "); }\nfn set_NAME_pack(i: i32, pack: PACK) { let whole = ", unit_type(),
                  "(", words, "); ", on_unit("UNIT = whole;"), " }\n");
  }

  const Binding& binding_;
  Placement placement_;
  const AccessorSettings& settings_;
  int bits_;  // Of an element.
  int per_unit_;
  int words_;  // In a unit.
  bool is_atomic_;
};

}  // namespace

std::string accessors_for(const Binding& binding, Placement placement,
                          const AccessorSettings& settings) {
  const std::string_view type = type_for(binding.array.dtype);
  if (!binding.array.place) {
    return uniform_accessors(binding.name, type, "TYPE()", settings.width) +
           filled_in("fn set_NAME(i: i32, value: TYPE) {}\n", binding.name, type, settings.width);
  }
  return filled_in(Writer(binding, placement, settings).write(), binding.name, type,
                   settings.width);
}

std::string uniform_accessors(std::string_view name, std::string_view type, std::string_view value,
                              int width) {
  return filled_in(concat("fn NAME(i: i32) -> TYPE { return ", value,
                          "; }\nfn NAME_pack(i: i32) -> PACK { return PACK(",
                          joined(width, [](int) { return "NAME(i), "; }), "); }\n"),
                   name, type, width);
}

}  // namespace teletensor::wgpu
