#include "rules.h"

#include <unordered_map>

#include "../math/activations.h"

namespace safe_ops::recompute {
namespace {

// For whatever else PyTorch tags as pointwise: activations, transcendental functions, comparisons and `where`.
constexpr Rule kPointwise{"pointwise", Rule::Plain, 1.5};

// Each must give the same bits every time, and draw no random number unless its kind says so. A name that the running
// torch lacks is passed over.
constexpr Rule kRules[] = {
    // Arithmetic, and the pointwise operators that lack the tag.
    {"add", Rule::Plain, 1, Operation::Add},
    {"sub", Rule::Plain, 1, Operation::Subtract},
    {"rsub", Rule::Plain, 1, Operation::SubtractFrom},
    {"mul", Rule::Plain, 1, Operation::Multiply},
    {"div", Rule::Plain, 1, Operation::Divide},
    {"neg", Rule::Plain, 1, Operation::Negate},
    {"pow", Rule::Plain, 1.5, Operation::Power},
    {"tanh", Rule::Plain, 1.5, Operation::Tanh},
    {"sigmoid", Rule::Plain, 1.5, Operation::Sigmoid},
    {"relu", Rule::Plain, 1},
    {"masked_fill", Rule::Plain, 1},
    {"hardswish", Rule::Plain, 1},
    {"_prelu_kernel", Rule::Plain, 1},
    {"glu", Rule::Plain, 1.5},
    {"log_sigmoid_forward", Rule::Plain, 2},
    // Casts and copies.
    {"_to_copy", Rule::Cast, 1, Operation::Copy},
    {"clone", Rule::Plain, 1, Operation::Copy},
    {"cat", Rule::Joins, 1},
    {"stack", Rule::Joins, 1},
    {"repeat", Rule::Plain, 1},
    {"roll", Rule::Plain, 2},
    {"flip", Rule::Plain, 1},
    {"tril", Rule::Plain, 1},
    {"triu", Rule::Plain, 1},
    {"im2col", Rule::Plain, 2},
    {"pixel_shuffle", Rule::Plain, 2},
    {"pixel_unshuffle", Rule::Plain, 2},
    {"channel_shuffle", Rule::Plain, 1},
    // Gathers.
    {"index_select", Rule::Picks, 1.5},
    {"index", Rule::Picks, 2},
    {"gather", Rule::Picks, 1.5},
    {"embedding", Rule::Picks, 1.5},
    {"grid_sampler_2d", Rule::Picks, 4},
    {"grid_sampler_3d", Rule::Picks, 5},
    {"cudnn_grid_sampler", Rule::Picks, 4},
    // Norms.
    {"native_layer_norm", Rule::Plain, 1.5},
    {"native_group_norm", Rule::Plain, 1.5},
    {"_fused_rms_norm", Rule::Plain, 1.5},
    {"native_batch_norm", Rule::BatchNorm, 1.5},
    {"cudnn_batch_norm", Rule::BatchNorm, 1.5},
    {"miopen_batch_norm", Rule::BatchNorm, 1.5},
    {"_softmax", Rule::Plain, 2},
    {"_safe_softmax", Rule::Plain, 2},
    {"_log_softmax", Rule::Plain, 2},
    // Pads.
    {"constant_pad_nd", Rule::Plain, 1.5},
    {"reflection_pad1d", Rule::Plain, 1.5},
    {"reflection_pad2d", Rule::Plain, 1.5},
    {"reflection_pad3d", Rule::Plain, 1.5},
    {"replication_pad1d", Rule::Plain, 1.5},
    {"replication_pad2d", Rule::Plain, 1.5},
    {"replication_pad3d", Rule::Plain, 1.5},
    // Upsampling.
    {"upsample_nearest1d", Rule::Plain, 2},
    {"upsample_nearest2d", Rule::Plain, 2},
    {"upsample_nearest3d", Rule::Plain, 2},
    {"_upsample_nearest_exact1d", Rule::Plain, 2},
    {"_upsample_nearest_exact2d", Rule::Plain, 2},
    {"_upsample_nearest_exact3d", Rule::Plain, 2},
    {"upsample_linear1d", Rule::Plain, 3},
    {"upsample_bilinear2d", Rule::Plain, 3},
    {"upsample_trilinear3d", Rule::Plain, 4},
    {"upsample_bicubic2d", Rule::Plain, 6},
    // Pooling.
    {"avg_pool2d", Rule::Plain, 3},
    {"avg_pool3d", Rule::Plain, 3},
    {"_adaptive_avg_pool2d", Rule::Plain, 3},
    {"_adaptive_avg_pool3d", Rule::Plain, 3},
    {"max_pool2d_with_indices", Rule::MaxPool, 3},
    {"max_pool3d_with_indices", Rule::MaxPool, 3},
    // Dropout, as the CPU and a GPU compute it.
    {"bernoulli", Rule::Bernoulli, 1},
    {"native_dropout", Rule::Dropout, 1, Operation::ScaleMasked},
    // Convolutions and matrix products.
    {"convolution", Rule::Product, 1},
    {"mm", Rule::Product, 1},
    {"addmm", Rule::Product, 1},
    {"bmm", Rule::Product, 1},
    {"baddbmm", Rule::Product, 1},
    // Attention's back ends. The math one is made of the operators above.
    {"_scaled_dot_product_flash_attention_for_cpu", Rule::Attention, 1},
    {"_scaled_dot_product_flash_attention", Rule::Attention, 1},
    {"_scaled_dot_product_efficient_attention", Rule::Attention, 1},
    {"_scaled_dot_product_cudnn_attention", Rule::Attention, 1},
    // Reductions.
    {"sum", Rule::Reduction, 1},
    {"mean", Rule::Reduction, 1},
    {"amax", Rule::Reduction, 1},
    {"amin", Rule::Reduction, 1},
    {"var", Rule::Reduction, 2},
    {"linalg_vector_norm", Rule::Reduction, 1.5},
};

bool is_tensor(const c10::Argument& argument) {
  return argument.type()->kind() == c10::TypeKind::TensorType;
}

// It returns a new tensor first, or overwrites its first argument, and has a kernel below autograd.
bool can_have_rule(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const auto &arguments = schema.arguments(), &returns = schema.returns();
  const bool in_place = op.operator_name().name.back() == '_';
  if (arguments.empty() || returns.empty() || !is_tensor(returns[0]) || in_place != bool(returns[0].alias_info()))
    return false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (bool(arguments[i].alias_info()) != (in_place && i == 0)) return false;
  }
  const bool is_composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                            !op.hasKernelForDispatchKey(c10::DispatchKey::Autograd);
  return !is_composite &&
         !op.hasKernelForDispatchKey(in_place ? c10::DispatchKey::BackendSelect : c10::DispatchKey::ADInplaceOrView);
}

std::vector<RuledOperator> find_ruled_operators() {
  std::vector<std::pair<c10::OperatorHandle, std::string>> candidates;  // each with its name, less a final underscore
  std::unordered_map<std::string, const Rule*> by_name;
  for (const Rule& rule : kRules) by_name.emplace(rule.name, &rule);
  // Older versions do not tag all of these as pointwise.
#define SAFE_OPS_ROW(kind, name, ...) by_name.emplace(name, &kPointwise);
  SAFE_OPS_ACTIVATIONS(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = full.name.rfind("aten::", 0) == 0 ? c10::Dispatcher::singleton().findSchema(full) : std::nullopt;
    if (!op || !can_have_rule(*op)) continue;
    std::string name = full.name.substr(std::strlen("aten::"));
    if (name.back() == '_') name.pop_back();
    // The special functions are slow, and a gradient's operators are of no use in a forward pass.
    const bool is_cheap =
        name.rfind("special_", 0) != 0 && name.find("gamma") == name.npos && name.find("backward") == name.npos;
    if (op->hasTag(at::Tag::pointwise) && is_cheap && !op->hasTag(at::Tag::nondeterministic_seeded))
      by_name.emplace(name, &kPointwise);
    // TorchScript has operators of the same names, with no kernels for tensors.
    if (op->hasKernelForDispatchKey(c10::DispatchKey::Autograd)) candidates.emplace_back(*op, std::move(name));
  }
  std::vector<RuledOperator> found;
  for (const auto& [op, name] : candidates) {
    if (const auto rule = by_name.find(name); rule != by_name.end()) found.push_back({op, rule->second});
  }
  return found;
}

}  // namespace

const std::vector<RuledOperator>& ruled_operators() {
  static const auto& found = *new std::vector<RuledOperator>(find_ruled_operators());
  return found;
}

}  // namespace safe_ops::recompute
