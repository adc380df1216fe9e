// What each PTX opcode does. Only those that the kernels compile to are here.
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <regex>
#include <stdexcept>
#include <unordered_map>

#include "instruction.h"

namespace standin {
namespace {

std::unordered_map<std::string, Action> table;

template <class F, class Result, class... Arguments>
Action as_action(Result (F::*)(Arguments...) const) {
  return [](const Instruction& instruction, Thread& thread) {
    [&]<size_t... each>(std::index_sequence<each...>) {
      thread.set(instruction.operands[0], F()(thread.get<Arguments>(instruction.operands[each + 1])...));
    }(std::index_sequence_for<Arguments...>());
  };
}

// Defines an opcode whose first operand is a function of the others.
template <class F>
void define(const std::string& opcode, F) {
  table[opcode] = as_action<F>(&F::operator());
}

enum class Space { Global, Shared, Parameter };

template <Space space>
uint8_t* locate(Thread& thread, uint64_t address, size_t bytes) {
  Block& block = *thread.block;
  if (address % bytes) throw std::runtime_error("a misaligned access");
  if constexpr (space == Space::Global) {
    if (block.regions && !block.last_used.holds(address, bytes)) {
      const auto found = std::ranges::find_if(*block.regions, [&](Region each) { return each.holds(address, bytes); });
      if (found == block.regions->end()) throw std::runtime_error("an access outside any allocation");
      block.last_used = *found;
    }
    return reinterpret_cast<uint8_t*>(address);
  } else {
    auto& memory = space == Space::Shared ? block.shared : block.parameters;
    if (uint32_t(address) + bytes > memory.size())
      throw std::runtime_error("an access beyond shared memory or the parameters");
    return memory.data() + uint32_t(address);
  }
}

template <Space space, class T, int count>
void load(const Instruction& instruction, Thread& thread) {
  T values[count];
  const uint64_t address = thread.slots[instruction.operands[count]] + instruction.offset;
  std::memcpy(values, locate<space>(thread, address, sizeof values), sizeof values);
  for (int i = 0; i < count; ++i) thread.set(instruction.operands[i], values[i]);
}

template <Space space, class T, int count>
void store(const Instruction& instruction, Thread& thread) {
  T values[count];
  for (int i = 0; i < count; ++i) values[i] = thread.get<T>(instruction.operands[i + 1]);
  const uint64_t address = thread.slots[instruction.operands[0]] + instruction.offset;
  std::memcpy(locate<space>(thread, address, sizeof values), values, sizeof values);
}

template <class T, int count>
void define_accesses(const std::string& type) {
  table["ld.global." + type] = table["ld." + type] = load<Space::Global, T, count>;
  table["st.global." + type] = table["st." + type] = store<Space::Global, T, count>;
  table["ld.shared." + type] = load<Space::Shared, T, count>;
  table["st.shared." + type] = store<Space::Shared, T, count>;
  table["ld.param." + type] = load<Space::Parameter, T, count>;
}

template <class T>
void define_moves(const std::string& type) {
  define_accesses<T, 1>(type);
  define_accesses<T, 2>("v2." + type);
  define_accesses<T, 4>("v4." + type);
  define("mov." + type, [](T a) { return a; });
  define("selp." + type, [](T a, T b, bool first) { return first ? a : b; });
}

template <class T>
void define_comparisons(const std::string& type) {
  define("setp.eq." + type, [](T a, T b) { return a == b; });
  define("setp.ne." + type, [](T a, T b) { return a < b || a > b; });
  define("setp.lt." + type, [](T a, T b) { return a < b; });
  define("setp.le." + type, [](T a, T b) { return a <= b; });
  define("setp.gt." + type, [](T a, T b) { return a > b; });
  define("setp.ge." + type, [](T a, T b) { return a >= b; });
}

template <class T>
void define_integer(const std::string& type) {
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  static constexpr uint32_t width = 8 * sizeof(T);
  define_moves<T>(type);
  define_comparisons<T>(type);
  define("add." + type, [](T a, T b) { return T(Wide(a) + b); });
  define("sub." + type, [](T a, T b) { return T(Wide(a) - b); });
  define("neg." + type, [](T a) { return T(-Wide(a)); });
  define("mul.lo." + type, [](T a, T b) { return T(Wide(a) * b); });
  define("mul.hi." + type, [](T a, T b) { return T(Wide(a) * b >> width); });
  define("mul.wide." + type, [](T a, T b) { return uint64_t(Wide(a) * b); });
  define("mad.lo." + type, [](T a, T b, T c) { return T(Wide(a) * b + c); });
  define("mad.wide." + type, [](T a, T b, uint64_t c) { return uint64_t(Wide(a) * b + c); });
  define("div." + type, [](T a, T b) { return b ? T(a / b) : T(-1); });
  define("rem." + type, [](T a, T b) { return b ? T(a % b) : a; });
  define("min." + type, [](T a, T b) { return std::min(a, b); });
  define("max." + type, [](T a, T b) { return std::max(a, b); });
  define("and." + type, [](T a, T b) { return T(a & b); });
  define("or." + type, [](T a, T b) { return T(a | b); });
  define("xor." + type, [](T a, T b) { return T(a ^ b); });
  define("not." + type, [](T a) { return T(~a); });
  define("shl." + type, [](T a, uint32_t by) { return T(Wide(a) << std::min(by, width)); });
  define("shr." + type, [](T a, uint32_t by) { return T(Wide(a) >> std::min(by, width)); });
  define("popc." + type, [](T a) { return std::popcount(std::make_unsigned_t<T>(a)); });
  define("cvt.f32." + type, [](T a) { return float(a); });
  define("cvt.f64." + type, [](T a) { return double(a); });
  for (const char* to : {"u16", "s16", "u32", "s32", "u64", "s64"}) {
    define("cvt." + std::string(to) + "." + type, [](T a) { return a; });  // whoever reads it takes the bits it needs
  }
}

template <class T>
void define_float(const std::string& type) {
  define_moves<T>(type);
  define_comparisons<T>(type);
  define("setp.equ." + type, [](T a, T b) { return !(a < b || a > b); });
  define("setp.neu." + type, [](T a, T b) { return a != b; });
  define("setp.ltu." + type, [](T a, T b) { return !(a >= b); });
  define("setp.leu." + type, [](T a, T b) { return !(a > b); });
  define("setp.gtu." + type, [](T a, T b) { return !(a <= b); });
  define("setp.geu." + type, [](T a, T b) { return !(a < b); });
  define("setp.num." + type, [](T a, T b) { return a == a && b == b; });
  define("setp.nan." + type, [](T a, T b) { return a != a || b != b; });
  define("add." + type, [](T a, T b) { return a + b; });
  define("sub." + type, [](T a, T b) { return a - b; });
  define("mul." + type, [](T a, T b) { return a * b; });
  define("div." + type, [](T a, T b) { return a / b; });
  define("fma." + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  define("rcp." + type, [](T a) { return 1 / a; });
  define("sqrt." + type, [](T a) { return std::sqrt(a); });
  define("neg." + type, [](T a) { return -a; });
  define("abs." + type, [](T a) { return std::fabs(a); });
  define("min." + type, [](T a, T b) { return std::fmin(a, b); });
  define("max." + type, [](T a, T b) { return std::fmax(a, b); });
  define("cvt.f32." + type, [](T a) { return float(a); });
  define("cvt.f64." + type, [](T a) { return double(a); });
}

// `mov` with a vector on one side, whose elements are equal shares of `width` bits.
template <int width>
void define_packing() {
  table["mov.b" + std::to_string(width) + "<"] = [](const Instruction& instruction, Thread& thread) {
    const int each = width / (instruction.count - 1);
    uint64_t whole = 0;
    for (int i = instruction.count - 1; i > 0; --i)
      whole = whole << each | (thread.slots[instruction.operands[i]] & ((1ull << each) - 1));
    thread.set(instruction.operands[0], whole);
  };
  table["mov.b" + std::to_string(width) + ">"] = [](const Instruction& instruction, Thread& thread) {
    const int parts = instruction.count - 1;
    const uint64_t whole = thread.slots[instruction.operands[parts]];
    for (int i = 0; i < parts; ++i) thread.set(instruction.operands[i], whole >> i * width / parts);
  };
}

uint32_t to_half(float v) {
  return v != v ? 0x7fff : std::bit_cast<uint16_t>(_Float16(v));
}

uint32_t to_bfloat16(float v) {
  const uint32_t bits = std::bit_cast<uint32_t>(v), kept = bits >> 16, cut = bits & 0xffff;
  return v != v ? 0x7fff : kept + (cut > 0x8000 || (cut == 0x8000 && kept % 2));
}

uint32_t permute(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, choices >>= 4) {
    const uint8_t byte = (uint64_t(high) << 32 | low) >> 8 * (choices & 7);
    result |= uint32_t(choices & 8 ? uint8_t(int8_t(byte) >> 7) : byte) << 8 * i;
  }
  return result;
}

float fma_rounding_down(float a, float b, float c) {
  std::fesetround(FE_DOWNWARD);
  const volatile float first = a, result = std::fma(first, b, c);
  std::fesetround(FE_TONEAREST);
  return result;
}

void define_all() {
  define_integer<uint8_t>("u8"), define_integer<int8_t>("s8");
  define_integer<uint16_t>("u16"), define_integer<int16_t>("s16");
  define_integer<uint32_t>("u32"), define_integer<int32_t>("s32");
  define_integer<uint64_t>("u64"), define_integer<int64_t>("s64");
  define_float<float>("f32"), define_float<double>("f64");
  define_packing<32>(), define_packing<64>();
  define("mov.pred", [](uint8_t a) { return a != 0; });
  define("and.pred", [](bool a, bool b) { return a && b; });
  define("or.pred", [](bool a, bool b) { return a || b; });
  define("xor.pred", [](bool a, bool b) { return a != b; });
  define("not.pred", [](bool a) { return !a; });
  define("cvta.global.u64", [](uint64_t address) { return address; });
  define("cvt.f32.f16", [](_Float16 a) { return float(a); });
  define("cvt.f16.f32", [](float a) { return to_half(a); });
  define("cvt.f16x2.f32", [](float high, float low) { return to_half(high) << 16 | to_half(low); });
  define("cvt.bf16x2.f32", [](float high, float low) { return to_bfloat16(high) << 16 | to_bfloat16(low); });
  define("cvt.sat.f32.f32", [](float a) { return a != a ? 0 : std::clamp(a, 0.0f, 1.0f); });
  define("fma.rm.f32", [](float a, float b, float c) { return fma_rounding_down(a, b, c); });
  define("ex2.approx.ftz.f32", [](float a) { return std::exp2(a); });
  define("ex2.approx.f32", [](float a) { return std::exp2(a); });
  define("cvt.rzi.s32.f32", [](float a) { return int32_t(a); });
  define("cvt.rni.f32.f32", [](float a) { return std::nearbyint(a); });
  define("rcp.approx.ftz.f64", [](double a) { return std::bit_cast<uint64_t>(1 / a) >> 32 << 32; });  // a first guess
  define("prmt.u32", [](uint32_t low, uint32_t high, uint32_t choices) { return permute(low, high, choices); });
  define("bfe.u32",
         [](uint32_t a, uint8_t from, uint8_t count) { return uint32_t(a >> from & ((1ull << count) - 1)); });
  define("bfi.u32", [](uint32_t field, uint32_t a, uint8_t from, uint8_t count) {
    const uint32_t place = ((1ull << count) - 1) << from;
    return (a & ~place) | (field << from & place);
  });
  define("bfi.u64", [](uint64_t field, uint64_t a, uint8_t from, uint8_t count) {
    const uint64_t place = ((1ull << count) - 1) << from;
    return (a & ~place) | (field << from & place);
  });
  table["bra"] = [](const Instruction& instruction, Thread& thread) {
    thread.next = thread.get<int>(instruction.operands[0]);
  };
  table["ret"] = [](const Instruction&, Thread& thread) { thread.waits = Waits::ForGood; };
  table["bar.sync"] = [](const Instruction&, Thread& thread) { thread.waits = Waits::ForBarrier; };
  table["shfl.sync.bfly.u32"] = [](const Instruction&, Thread& thread) { thread.waits = Waits::ForShuffle; };
}

}  // namespace

Action action_for(const std::string& opcode, char shape) {
  if (table.empty()) define_all();
  const std::string written = shape ? opcode + shape : opcode;
  if (const auto known = table.find(written); known != table.end()) return known->second;
  // These modifiers name the default or change no value, and untyped bits behave as unsigned ones.
  static const std::regex silent(R"(\.(rn|uni|to|wb)\b)"), bits(R"(\.b(\d+)\b)");
  const auto found = table.find(std::regex_replace(std::regex_replace(written, silent, ""), bits, ".u$1"));
  if (found == table.end()) throw std::runtime_error("the unknown instruction " + written);
  return table[written] = Action(found->second);
}

}  // namespace standin
