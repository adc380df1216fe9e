// Turns the text of a kernel into instructions.
#include <algorithm>
#include <sstream>

#include "kernel.h"

namespace standin {
namespace {

// Until the constants have all been counted, a register's slot is its number and this.
constexpr int kRegisterMark = 1 << 20;

std::vector<std::string> words_of(std::string text, const char* separators) {
  std::ranges::replace_if(text, [&](char c) { return std::strchr(separators, c); }, ' ');
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

}  // namespace

Kernel::Kernel(const std::string& ptx) {
  std::string text;
  std::istringstream lines(ptx);
  for (std::string line; std::getline(lines, line);) text += line.substr(0, line.find("//")) + "\n";

  const size_t open = text.find('(', text.find(".entry")), close = text.find(')', open);
  std::istringstream parameters(text.substr(open + 1, close - open - 1)), body(text.substr(text.find('{', close)));
  for (std::string each; std::getline(parameters, each, ',');) declare(each);
  for (std::string each; std::getline(body, each, ';');) decode(each);

  const auto place = [&](int& slot) { slot += slot >= kRegisterMark ? int(constants_.size()) - kRegisterMark : 0; };
  for (Instruction& instruction : code_) {
    place(instruction.guard);
    std::for_each_n(instruction.operands, instruction.count, place);
  }
}

// As in `.param .align 8 .b8 name[96]`. The name then stands for the offset.
void Kernel::declare(const std::string& statement) {
  const auto words = words_of(statement, "[]");
  const size_t alignment = std::stoul(words.at(2)), bytes = std::stoul(words.at(5));
  const bool is_shared = words[0] == ".shared";
  const size_t used = is_shared ? shared_bytes_ : parameters_.empty() ? 0 : parameters_.back().end;
  const size_t begin = (used + alignment - 1) / alignment * alignment;
  slots_[words[4]] = int(constants_.size());
  constants_.push_back(begin);
  is_shared ? void(shared_bytes_ = begin + bytes) : parameters_.push_back({begin, begin + bytes});
}

// A number or a label is a constant, and any other new name a register.
int Kernel::slot_of(const std::string& name) {
  if (const auto found = slots_.find(name); found != slots_.end()) return found->second;
  if (!std::strchr("0123456789-$", name[0])) return slots_[name] = kRegisterMark + registers_++;
  const bool is_float = name.starts_with("0f") || name.starts_with("0d");
  constants_.push_back(std::strtoull(name.c_str() + (is_float ? 2 : 0), nullptr, is_float ? 16 : 0));
  return slots_[name] = int(constants_.size()) - 1;
}

void Kernel::decode(std::string statement) {
  for (;;) {
    statement.erase(0, statement.find_first_not_of(std::string(" \t\n{}\0", 6)));
    if (!statement.starts_with('$')) break;
    const size_t colon = statement.find(':');
    const int label = slot_of(statement.substr(0, colon));
    constants_[label] = code_.size();
    statement.erase(0, colon + 1);
  }
  if (statement.starts_with(".shared")) declare(statement);
  if (statement.empty() || statement[0] == '.') return;

  auto words = words_of(statement, ",{}[]");
  Instruction instruction{nullptr, kTrue};
  if (words[0][0] == '@') {
    instruction.runs_if = words[0][1] != '!';
    instruction.guard = slot_of(words[0].substr(instruction.runs_if ? 1 : 2));
    words.erase(words.begin());
  }
  const std::string opcode = words[0], verb = opcode.substr(0, opcode.find('.'));
  const size_t brace = verb == "mov" ? statement.find('{') : std::string::npos;
  instruction.action = action_for(opcode, brace == std::string::npos ? 0 : brace < statement.find(',') ? '>' : '<');
  const bool only_moves = verb == "ld" || verb == "st" || verb == "mov" || verb == "selp";
  instruction.is_double = !only_moves && opcode.find(".f64") != std::string::npos;
  for (size_t i = 1; i < words.size(); ++i) {
    const size_t plus = words[i].find('+');
    if (plus != std::string::npos) instruction.offset = std::stoll(words[i].substr(plus + 1));
    // A shuffle's second result, after the bar, is never read.
    instruction.operands[instruction.count++] = slot_of(words[i].substr(0, std::min(plus, words[i].find('|'))));
  }
  code_.push_back(instruction);
}

}  // namespace standin
