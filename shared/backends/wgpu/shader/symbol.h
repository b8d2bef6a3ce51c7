// An op's arithmetic is declared once, as a template in shared/ops/core. Called with Symbols in
// place of numbers, it gives the text of the same expression in WGSL. An op that uses anything
// which is not here doesn't compile, so the two can't drift apart.
#pragma once

#include <iomanip>

#include "shared/base/text.h"

namespace teletensor::wgpu {

// A WGSL expression of type bool.
struct Truth {
  std::string text;

  friend Truth operator!(const Truth& x) { return {"!(" + x.text + ")"}; }
  friend Truth operator&&(const Truth& a, const Truth& b) {
    return {"(" + a.text + " & " + b.text + ")"};
  }
  friend Truth operator||(const Truth& a, const Truth& b) {
    return {"(" + a.text + " | " + b.text + ")"};
  }
};

// A WGSL expression of the shader's type T.
class Symbol {
 public:
  Symbol(double number)  // NOLINT(*-explicit-*): the ops mix numbers in
      : text_(concat("T_number(", std::showpoint, std::setprecision(17), number, ")")) {}
  explicit Symbol(const Truth& truth) : text_(choose(truth, 1, Symbol(0)).text_) {}

  static Symbol spelled(std::string text) { return Symbol(std::move(text)); }
  const std::string& text() const { return text_; }

  friend Symbol choose(const Truth& condition, const Symbol& a, const Symbol& b) {
    return Symbol("select(" + b.text_ + ", " + a.text_ + ", " + condition.text + ")");
  }

// Each calls the function T_NAME of wgsl/.
// NOLINTBEGIN(bugprone-macro-parentheses): a type can't stand in them
#define TT_OF_ONE(Result, function, name) \
  friend Result function(const Symbol& x) { return Result{"T_" #name "(" + x.text_ + ")"}; }
#define TT_OF_TWO(Result, function, name)                           \
  friend Result function(const Symbol& a, const Symbol& b) {        \
    return Result{"T_" #name "(" + a.text_ + ", " + b.text_ + ")"}; \
  }
// NOLINTEND(bugprone-macro-parentheses)
#define TT_UNARY(name) TT_OF_ONE(Symbol, name, name)
#define TT_BINARY(name) TT_OF_TWO(Symbol, name, name)

  // clang-format off
  TT_UNARY(negated) TT_UNARY(floor) TT_UNARY(ceil) TT_UNARY(rint) TT_UNARY(trunc) TT_UNARY(sqrt)
  TT_UNARY(exp) TT_UNARY(expm1) TT_UNARY(log) TT_UNARY(log1p) TT_UNARY(log2) TT_UNARY(log10)
  TT_UNARY(sin) TT_UNARY(cos) TT_UNARY(tan) TT_UNARY(asin) TT_UNARY(acos) TT_UNARY(atan)
  TT_UNARY(sinh) TT_UNARY(cosh) TT_UNARY(tanh) TT_UNARY(erf) TT_UNARY(erfc)
  TT_BINARY(plus) TT_BINARY(times) TT_BINARY(larger) TT_BINARY(smaller) TT_BINARY(power)
  TT_BINARY(floor_quotient) TT_BINARY(floor_remainder) TT_BINARY(atan2)
  TT_BINARY(shifted_left) TT_BINARY(shifted_right)
  TT_OF_ONE(Symbol, operator-, negated)
  TT_OF_TWO(Symbol, operator+, plus) TT_OF_TWO(Symbol, operator-, minus)
  TT_OF_TWO(Symbol, operator*, times) TT_OF_TWO(Symbol, operator/, divided)
  TT_OF_ONE(Truth, is_nan, is_nan) TT_OF_ONE(Truth, is_inf, is_inf)
  TT_OF_ONE(Truth, is_negative, is_negative)
  TT_OF_TWO(Truth, operator==, equal) TT_OF_TWO(Truth, operator<, less)
  TT_OF_TWO(Truth, operator<=, less_equal)
  friend Truth operator!=(const Symbol& a, const Symbol& b) { return !(a == b); }
  // clang-format on

#undef TT_OF_ONE
#undef TT_OF_TWO
#undef TT_UNARY
#undef TT_BINARY

  friend Truth operator>(const Symbol& a, const Symbol& b) { return b < a; }
  friend Truth operator>=(const Symbol& a, const Symbol& b) { return b <= a; }
  friend Symbol operator~(const Symbol& x) { return Symbol("(~" + x.text_ + ")"); }
  friend Symbol operator&(const Symbol& a, const Symbol& b) { return a.with(" & ", b); }
  friend Symbol operator|(const Symbol& a, const Symbol& b) { return a.with(" | ", b); }
  friend Symbol operator^(const Symbol& a, const Symbol& b) { return a.with(" ^ ", b); }

 private:
  explicit Symbol(std::string text) : text_(std::move(text)) {}

  Symbol with(const char* sign, const Symbol& other) const {
    return Symbol("(" + text_ + sign + other.text_ + ")");
  }

  std::string text_;
};

}  // namespace teletensor::wgpu
