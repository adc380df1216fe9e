#include "families.h"

#include <array>
#include <atomic>
#include <limits>

#include "../cuda/plans.h"
#include "names.h"

namespace safe_ops {
namespace {

// The activations come first, in the order of their table.
enum Family { kPlanes = std::size(kNames), kColumns, kGroups, kLosses, kPrograms, kFamilies };
constexpr const char* kOtherFamilies[] = {"planes", "columns", "groups", "losses", "programs"};
constexpr int kDtypes = int(Dtype::Half) + 1;
static_assert(kFamilies <= 32);

struct Record {
  std::atomic<Checker> checker{nullptr};
  std::atomic<uint32_t> passed[kDtypes][2] = {};  // a bit for each family: specialised, then general
};

Record cpu_record;
std::array<Record, std::numeric_limits<c10::DeviceIndex>::max() + 1> cuda_records;

Record& record_of(c10::Device device) {
  return device.is_cuda() ? cuda_records[device.index()] : cpu_record;
}

bool passes(c10::Device device, c10::ScalarType dtype, int family, bool general) {
  Record& record = record_of(device);
  std::atomic<uint32_t>& passed = record.passed[int(dtype_of(dtype))][general];
  const Checker checker = record.checker;
  if (passed >> family & 1 || !checker) return true;
  const char* name = family < kPlanes ? kNames[family].op : kOtherFamilies[family - kPlanes];
  const std::optional<bool> answer = checker(device, dtype, name, general);
  if (answer == true) passed |= 1u << family;
  return answer != false;
}

bool passes(const Tensor& tensor, int family, bool general) {
  return passes(tensor.device(), tensor.scalar_type(), family, general);
}

// An unaligned tensor needs both forms, since what is made from it is aligned. One that is not dense is copied first.
bool passes(const Tensor& tensor, int family) {
  const int lanes = cuda::lanes_for(dtype_of(tensor.scalar_type()), /*share_channel=*/family < kPlanes);
  const bool unaligned = uintptr_t(address(tensor)) % cuda::kPackBytes && tensor.is_non_overlapping_and_dense();
  return passes(tensor, family, cuda::is_general_size(tensor.numel(), lanes)) &&
         (!unaligned || passes(tensor, family, /*general=*/true));
}

}  // namespace

void before_each_family(c10::DeviceType type, Checker checker) {
  const auto reset = [&](Record& record) {
    record.checker = checker;
    for (auto& forms : record.passed) forms[0] = forms[1] = 0;
  };
  if (type == c10::kCPU) return reset(cpu_record);
  for (Record& record : cuda_records) reset(record);
}

bool is_checked(const Tensor& tensor, Act kind) {
  return !record_of(tensor.device()).checker || passes(tensor, int(kind));
}

bool is_checked_for_loss(const Tensor& tensor) {
  return passes(tensor, kLosses, /*general=*/true);
}

bool is_checked_for_programs(c10::Device device, bool may_block) {
  const Record& record = record_of(device);
  if (!may_block) return !record.checker || record.passed[int(Dtype::Float)][true] >> kPrograms & 1;
  return passes(device, at::kFloat, kPrograms, /*general=*/true);
}

bool is_checked(const Tensor& tensor, const Shape& shape, Act kind) {
  if (!record_of(tensor.device()).checker) return true;
  const auto sums_planes = [&](const Shape& summed) {
    return cuda::has_long_planes(cuda::as_summed(summed), dtype_of(tensor.scalar_type()));
  };
  // The norm's own check covers the form of the kernels, so the activation's formulas take the quicker one.
  if (kind != Act::None && !passes(tensor, int(kind), /*general=*/false)) return false;
  if (!shape.group) return passes(tensor, sums_planes(shape) ? kPlanes : kColumns);
  // The check of groups has long planes.
  return passes(tensor, kGroups) && (sums_planes(shape.planes_as_channels()) || passes(tensor, kColumns));
}

}  // namespace safe_ops
