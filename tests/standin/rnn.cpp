// What PyTorch needs to hear from cuDNN's RNN: where each weight lies in the flat buffer, and how large the rest is.
#include <cudnn.h>

#include <algorithm>

#include "answer.h"
#include "controls.h"

struct cudnnTensorStruct {
  int rows = 0, columns = 0;
};

// The buffer holds the matrices of every layer and direction, and then their biases.
struct cudnnRNNStruct {
  int gates, directions, element_bytes, inputs, hidden, outputs, layers;

  int pseudo_layers() const { return layers * directions; }
  int matrices() const { return 2 * gates + (outputs != hidden); }

  // The gates' matrices for the input come first, then those for the hidden state, and last the projection.
  cudnnTensorStruct matrix(int layer, int id) const {
    if (id == 2 * gates) return {outputs, hidden};
    return {hidden, id >= gates ? outputs : layer < directions ? inputs : outputs * directions};
  }

  size_t matrix_offset(int layer, int id) const {
    size_t elements = 0;
    for (int earlier = 0; earlier < layer * matrices() + id; ++earlier) {
      const cudnnTensorStruct shape = matrix(earlier / matrices(), earlier % matrices());
      elements += size_t(shape.rows) * shape.columns;
    }
    return elements * element_bytes;
  }

  size_t bias_offset(int layer, int id) const {
    return matrix_offset(pseudo_layers(), 0) + size_t(layer * 2 * gates + id) * hidden * element_bytes;
  }
};

namespace {

// The real sizes depend on the GPU. These only must not be 0, since an empty tensor is not watched.
constexpr size_t kReserveBytes = 1024, kDropoutStateBytes = 4096;

cudnnStatus_t trace(const char* name, cudnnHandle_t handle, const void* weights) {
  cudaStream_t stream;
  cudnnGetStream(handle, &stream);
  standin::trace(name, stream, 0, weights);
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* made) {
  return answer(made, new cudnnTensorStruct);
}
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  delete tensor;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* made) {
  return answer(made, new cudnnRNNStruct);
}
cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) {
  delete rnn;
  return CUDNN_STATUS_SUCCESS;
}

// PyTorch asks this only of the descriptors that cudnnGetRNNWeightParams has filled.
cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int, cudnnDataType_t*, int* rank, int* sizes,
                                         int*) {
  std::ranges::copy(std::initializer_list{1, tensor->rows, tensor->columns}, sizes);
  return answer(rank, 3);
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t, cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t, int32_t inputs,
                                       int32_t hidden, int32_t outputs, int32_t layers, cudnnDropoutDescriptor_t,
                                       uint32_t) {
  const int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  const int element_bytes = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
  *rnn = {gates, direction == CUDNN_BIDIRECTIONAL ? 2 : 1, element_bytes, inputs, hidden, outputs, layers};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t* bytes) {
  return answer(bytes, rnn->bias_offset(rnn->pseudo_layers(), 0));
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int32_t layer, size_t,
                                      const void* buffer, int32_t id, cudnnTensorDescriptor_t matrix_shape,
                                      void** matrix, cudnnTensorDescriptor_t bias_shape, void** bias) {
  answer(matrix_shape, rnn->matrix(layer, id));
  answer(matrix, uintptr_t(buffer) + rnn->matrix_offset(layer, id));
  answer(bias_shape, cudnnTensorStruct{rnn->hidden, 1});
  return answer(bias, uintptr_t(buffer) + rnn->bias_offset(layer, id));
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t* workspace, size_t* reserve) {
  return answer(workspace, 0), answer(reserve, kReserveBytes);
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* bytes) {
  return answer(bytes, kDropoutStateBytes);
}

cudnnStatus_t cudnnRNNForward(cudnnHandle_t handle, cudnnRNNDescriptor_t, cudnnForwardMode_t, const int32_t*,
                              cudnnRNNDataDescriptor_t, const void*, cudnnRNNDataDescriptor_t, void*,
                              cudnnTensorDescriptor_t, const void*, void*, cudnnTensorDescriptor_t, const void*, void*,
                              size_t, const void* weights, size_t, void*, size_t, void*) {
  return trace("rnn", handle, weights);
}

cudnnStatus_t cudnnRNNBackwardData_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t, const int32_t*,
                                      cudnnRNNDataDescriptor_t, const void*, const void*, cudnnRNNDataDescriptor_t,
                                      void*, cudnnTensorDescriptor_t, const void*, const void*, void*,
                                      cudnnTensorDescriptor_t, const void*, const void*, void*, size_t,
                                      const void* weights, size_t, void*, size_t, void*) {
  return trace("rnn_backward", handle, weights);
}

}  // extern "C"
