// The table of stock operators whose outputs get recipes, and what is done round each.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "operations.h"

namespace safe_ops::recompute {

struct Rule {
  enum Kind {
    Plain,      // it is replayed
    Cast,       // likewise, and a cast of a parameter counts as that parameter
    Joins,      // see Recipe::only_joins
    Picks,      // see Recipe::only_picks
    BatchNorm,  // the replay leaves the running statistics alone
    MaxPool,    // its indices are packed too
    Bernoulli,  // it is random, so its output is packed instead
    Dropout,    // its mask is packed, and its output is the input times that
    Product,    // it is replayed only if the scope asks for more
    Attention,  // only under a budget, and with the random numbers that its dropout drew
    Reduction,  // only under a budget
  };

  // How much recomputation a scope must ask for.
  enum class Level { Default, More, Budget };
  Level level() const { return kind == Product ? Level::More : kind > Product ? Level::Budget : Level::Default; }

  const char* name;  // of an ATen operator with all its overloads, and its in-place twin
  Kind kind;
  double slowness;  // its time over that of a copy which moves as many bytes, roughly
  Operation operation = Operation::None;
};

struct RuledOperator {
  c10::OperatorHandle op;
  const Rule* rule;
};

// Every operator of the running torch that has a rule.
const std::vector<RuledOperator>& ruled_operators();

// Whether outputs get recipes here and now. This is all that code outside a scope pays for.
bool is_tagging(const Rule& rule);

// Lets `stock` run the operator on the stack, and then gives the output its recipe.
void run_and_tag(const Rule& rule, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                 c10::function_ref<void()> stock);

}  // namespace safe_ops::recompute
