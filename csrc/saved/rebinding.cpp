#include "rebinding.h"

#include "../launch/devices.h"
#include "host.h"
#include "watch.h"

namespace safe_ops::saved {
namespace {

// `.data =` hands this on to the parameter, and the next one takes it off. A lazy module's parameter is filled in the
// same way, but is then initialised, which moves its version.
struct Gathered final : c10::BackendMeta {
  explicit Gathered(uint32_t at) : version(at) {}
  uint32_t version;
};

}  // namespace

void before_rebinding(const Tensor& tensor, const Tensor& data) {
  if (!is_ordinary(tensor) || data.is_nested() || tensor.is_inference() || tensor.is_view() || !tensor.is_leaf())
    return;
  if (tensor.sym_sizes() == data.sym_sizes() && tensor.device() == data.device()) return;
  if (tensor.numel() > 0) return Watch::before_release(tensor);
  if (is_ordinary(data) && host.is_parameter(tensor) && !data.unsafeGetTensorImpl()->get_backend_meta()) {
    data.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Gathered>(tensor._version()));
  }
}

bool is_gathered(const Tensor& parameter) {
  const auto* mark = dynamic_cast<Gathered*>(parameter.unsafeGetTensorImpl()->get_backend_meta());
  return mark && mark->version == parameter._version();
}

}  // namespace safe_ops::saved
