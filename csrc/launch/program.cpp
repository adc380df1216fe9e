#include "program.h"

#include <ATen/ExpandUtils.h>
#include <ATen/record_function.h>

#include <cstring>

#include "families.h"
#include "launch.h"

namespace safe_ops {
namespace {

// A row that is summed must stay in the cache, and a narrower one would leave most lanes idle.
constexpr int64_t kShortestSummed = 8, kLongestSummed = 1 << 14;

// The parts share out the work, and their sums are read again.
constexpr int64_t kFewestPartRows = 16, kMostParts = 1024;

Type type_of(c10::ScalarType dtype) {
  if (dtype == at::kBFloat16) return Type::BFloat16;
  return dtype == at::kHalf ? Type::Half : dtype == at::kFloat ? Type::Float : Type::Bool;
}

bool names_operand(Op op) {
  return op >= Op::Load;
}

}  // namespace

bool has_programs(c10::Device device, size_t dims) {
  return dims <= Program::kMostDims + 1 && opens(device) && is_checked_for_programs(device);
}

bool has_checked_programs(c10::Device device, size_t dims) {
  return dims <= Program::kMostDims + 1 && is_open(device) && is_checked_for_programs(device, /*may_block=*/false);
}

bool ProgramWriter::can_sum() const {
  const auto sizes = domain_.sizes();
  return sizes.size() > 1 && domain_.strides().back() == 1 && sizes.back() >= kShortestSummed &&
         sizes.back() <= kLongestSummed;
}

Symbol ProgramWriter::append(Op op, Type type, size_t slot, c10::ArrayRef<Symbol> inputs) {
  Instruction added{op, type, uint8_t(slot), false, {}};
  for (size_t k = 0; k < std::size(added.inputs) && !inputs.empty(); ++k)
    added.inputs[k] = inputs[k < inputs.size() ? k : 0].index;
  const auto is_same = [&](const Instruction& earlier) { return std::memcmp(&earlier, &added, sizeof added) == 0; };
  const size_t index = std::find_if(code_.begin(), code_.end(), is_same) - code_.begin();
  if (index == code_.size()) code_.push_back(added);
  TORCH_INTERNAL_ASSERT(code_.size() <= Program::kLongest && operands_.size() <= Program::kMostOperands &&
                        numbers_.size() <= Program::kMostNumbers);
  return {this, uint8_t(index)};
}

Symbol ProgramWriter::load(c10::ScalarType dtype) {
  operands_.emplace_back();
  return append(Op::Load, type_of(dtype), operands_.size() - 1);
}

Symbol ProgramWriter::load(const Tensor& tensor) {
  const Symbol loaded = load(tensor.scalar_type());
  operands_.back().tensor = tensor;
  return loaded;
}

bool ProgramWriter::give(Symbol loaded, Tensor tensor) {
  const Instruction& step = code_[loaded.index];
  const bool fits =
      step.type == Type::Bit ||
      (is_ordinary(tensor) && tensor.device() == domain_.device() && is_loadable(tensor.scalar_type()) &&
       type_of(tensor.scalar_type()) == step.type && at::is_expandable_to(tensor.sizes(), domain_.sizes()));
  operands_[step.slot].tensor = std::move(tensor);
  return fits;
}

Symbol ProgramWriter::as_bits(Symbol loaded, const Layout& layout) {
  code_[loaded.index].type = Type::Bit;
  operands_[code_[loaded.index].slot].bits = layout;
  return loaded;
}

// Equal numbers are not merged, or the code would depend on their values, and a GPU would compile it again.
Symbol ProgramWriter::number(double value) {
  numbers_.push_back(float(value));
  return append(Op::Number, Type::Float, numbers_.size() - 1);
}

Symbol ProgramWriter::apply(Op op, c10::ArrayRef<Symbol> inputs, c10::ScalarType rounded_to, Act kind) {
  if (op == Op::Copy && rounded_to == at::kFloat) return inputs[0];
  return append(op, type_of(rounded_to), size_t(kind), inputs);
}

void ProgramWriter::store(Symbol value, const Tensor& tensor) {
  operands_.push_back({tensor});
  append(Op::Store, type_of(tensor.scalar_type()), operands_.size() - 1, {value});
}

Tensor ProgramWriter::store_bits(Symbol value) {
  operands_.push_back({domain_.empty_mask(), domain_});
  append(Op::Store, Type::Bit, operands_.size() - 1, {value});
  return operands_.back().tensor;
}

int64_t ProgramWriter::part_rows() const {
  return std::max(kFewestPartRows, ceil_div(domain_.numel() / domain_.sizes().back(), kMostParts));
}

Tensor ProgramWriter::store_column_sums(Symbol value) {
  const int64_t columns = domain_.sizes().back(), parts = ceil_div(domain_.numel() / columns, part_rows());
  operands_.push_back({empty_vector({parts, columns}, at::kFloat, domain_.device())});
  append(Op::ColumnSum, Type::Float, operands_.size() - 1, {value});
  return operands_.back().tensor;
}

// Dimensions that every operand steps through as one are joined.
void ProgramWriter::lay_out(Program& program) const {
  const auto sizes = domain_.sizes(), strides = domain_.strides();
  c10::DimVector order;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1) order.push_back(d);
  }
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return strides[a] < strides[b]; });
  const bool sums = program.has(Op::RowSum) || program.has(Op::ColumnSum);
  bool is_walked[Program::kMostOperands];
  for (const Instruction& step : code_) {
    if (names_operand(step.op)) is_walked[step.slot] = step.op != Op::ColumnSum;
  }
  const auto stride_in = [&](size_t slot, int64_t d) -> int64_t {
    const auto& [tensor, bits] = operands_[slot];
    const auto own = bits ? bits->sizes() : tensor.sizes();
    d -= sizes.size() - own.size();
    return !is_walked[slot] || d < 0 || own[d] == 1 ? 0 : (bits ? bits->strides() : tensor.strides())[d];
  };
  int level = -1;  // 0 is that of the columns
  const auto size = [&]() -> int64_t& { return level ? program.sizes[level - 1] : program.columns; };
  const auto stride = [&](size_t slot) -> int64_t& {
    return level ? program.operands[slot].strides[level - 1] : program.operands[slot].step;
  };
  program.columns = 1;
  for (size_t slot = 0; slot < operands_.size(); ++slot) program.operands[slot].step = 1;
  for (const int64_t d : order) {
    bool joins = level > (sums ? 0 : -1);
    for (size_t slot = 0; joins && slot < operands_.size(); ++slot) joins = stride_in(slot, d) == stride(slot) * size();
    if (joins) {
      size() *= sizes[d];
      continue;
    }
    ++level;
    size() = sizes[d];
    for (size_t slot = 0; slot < operands_.size(); ++slot) stride(slot) = stride_in(slot, d);
  }
  program.dims = std::max(level, 0);
  program.rows = domain_.numel() / program.columns;
  program.part_rows = sums ? part_rows() : 1;
}

void ProgramWriter::run() {
  RECORD_FUNCTION("safe_ops::fused", c10::ArrayRef<const c10::IValue>());
  Program program{code_.data(), int(code_.size())};
  lay_out(program);
  std::copy(numbers_.begin(), numbers_.end(), program.numbers);
  for (auto step = code_.rbegin(); step != code_.rend(); ++step) {  // stores first: they can move a lazy clone
    if (!names_operand(step->op)) continue;
    const Tensor& tensor = operands_[step->slot].tensor;
    program.operands[step->slot].data =
        step->op == Op::Load ? const_cast<void*>(address(tensor)) : mutable_address(tensor);
  }
  for (Instruction& step : code_) {
    for (int k = 0; k < inputs_of(step.op); ++k) step.varies = step.varies || code_[step.inputs[k]].varies;
    if (step.op == Op::RowSum) step.varies = false;
    if (step.op == Op::Load || step.op == Op::Store) step.varies = program.operands[step.slot].step != 0;
  }
  size_t bytes = 0;
  for (const Operand& each : operands_) bytes += std::min(each.tensor.nbytes(), each.tensor.storage().nbytes());
  Launch(domain_.device()).program(program, bytes);
  operands_.clear();
}

}  // namespace safe_ops
