#pragma once

#include <cudnn_graph.h>

// Fills a result that the caller may not have asked for, and reports success, which is 0 in every library.
template <class T, class Value>
cudnnStatus_t answer(T* place, Value value) {
  if (place) *place = T(value);
  return CUDNN_STATUS_SUCCESS;
}
