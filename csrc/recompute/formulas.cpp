// Which replays a program can do with the very bits of stock's kernels, and how.
#include <cmath>

#include "ledger.h"
#include "replay.h"

namespace safe_ops::recompute {
namespace {

bool is_real_number(const c10::IValue& value) {
  return value.isDouble() || value.isInt();
}

// Stock's kernels differ in whether they first round a number to a 16-bit type, but not for a factor.
bool is_unambiguous(Operation operation, size_t index, double number, const Layout& layout) {
  // A GPU multiplies by a divisor's reciprocal.
  if (int exponent; operation == Operation::Divide && index == 1 && !layout.device().is_cpu())
    return std::abs(std::frexp(number, &exponent)) == 0.5 && std::abs(exponent) < 64;
  if (layout.scalar_type() == at::kFloat) return true;
  if (index == 1 && (operation == Operation::Multiply || operation == Operation::Divide)) return true;
  return number == (layout.scalar_type() == at::kHalf ? float(c10::Half(number)) : float(c10::BFloat16(number)));
}

}  // namespace

bool Replay::has_formula(const Layout& layout) const {
  const c10::ScalarType dtype = layout.scalar_type();
  if (operation == Operation::None || !is_fusable(dtype)) return false;
  for (const Ingredient& each : ingredients) {
    const c10::ScalarType own = each.geometry.dtype.toScalarType();
    const bool is_widened = own == dtype || own == at::kBool || dtype == at::kFloat || operation == Operation::Copy;
    if (!is_loadable(own) || !is_widened || each.cell->ledger.device != layout.device()) return false;
  }
  if (operation == Operation::Power) {
    const double exponent = is_real_number(arguments_[1]) ? arguments_[1].toScalar().toDouble() : 0;
    return dtype != at::kHalf && (exponent == 2 || exponent == 3);
  }
  if (operation < Operation::Add || operation > Operation::Divide) return true;
  for (const size_t index : {0, 1}) {
    const c10::IValue& term = arguments_[index];
    if (!term.isNone() &&
        !(is_real_number(term) && is_unambiguous(operation, index, term.toScalar().toDouble(), layout)))
      return false;
  }
  // That is `alpha`, or a division's rounding.
  if (arguments_.size() == 2 || arguments_[2].isNone()) return true;
  return is_real_number(arguments_[2]) && arguments_[2].toScalar().toDouble() == 1;
}

Symbol Replay::formula(ProgramWriter& program, c10::ArrayRef<Symbol> inputs, const Layout& layout) const {
  const auto apply = [&](Op op, c10::ArrayRef<Symbol> terms) { return program.apply(op, terms, layout.scalar_type()); };
  const auto number = [&](size_t index) { return arguments_[index].toScalar().toDouble(); };
  const auto term = [&](size_t index) {
    return !arguments_[index].isNone() ? program.number(number(index)) : index ? inputs.back() : inputs.front();
  };
  const Symbol x = term(0);
  switch (operation) {
    case Operation::Copy:
      return apply(Op::Copy, {x});
    case Operation::Negate:
      return -x;
    case Operation::Add:
      return apply(Op::Add, {x, term(1)});
    case Operation::Subtract:
      return apply(Op::Subtract, {x, term(1)});
    case Operation::SubtractFrom:
      return apply(Op::Subtract, {term(1), x});
    case Operation::Multiply:
      return apply(Op::Multiply, {x, term(1)});
    case Operation::Divide:
      return apply(Op::Divide, {x, term(1)});
    case Operation::Power:
      return apply(Op::Multiply, {number(1) == 2 ? x : apply(Op::Multiply, {x, x}), x});
    case Operation::ScaleMasked:
      return apply(Op::Multiply, {x * term(1), term(2)});
    default:
      return apply(curve_of(operation), {x});
  }
}

}  // namespace safe_ops::recompute
