#include "streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "../compat/streams.h"
#include "reading.h"

namespace safe_ops::saved {

std::optional<c10::Stream> current_stream(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void note_use(const at::Tensor& tensor, c10::Stream stream) {
  Reading reading;  // before torch 2.13, the allocator would not know the memory for its own
  reading.add(tensor);
  c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

// The event is recorded only now, since one from the time of the write may belong to another graph's capture. A graph
// can wait for nothing outside itself, and need not: whoever launches it has ordered it after the earlier work.
void wait_for(c10::Stream writer, const at::Tensor& tensor) {
  const c10::Stream reader = *current_stream(tensor.device());
  if (reader == writer) return;
  if (!compat::is_capturing(reader) || compat::is_capturing(writer)) {
    c10::Event done(writer.device_type());
    done.record(writer);
    done.block(reader);
  }
  note_use(tensor, reader);
}

}  // namespace safe_ops::saved
