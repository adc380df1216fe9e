// Stands in front of PyTorch's allocators, so that a budget hears of each allocation before it is made.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

namespace safe_ops::recompute {

class Room;

namespace allocators {

// From now on, the CPU's allocations are counted. Returns the number that the next one will have.
uint64_t start_counting();

// Whether that memory is an allocation of this number or a later one.
bool is_counted(const void* memory, uint64_t since);

// Chooses the CPU's allocations that `bytes_allocated` covers.
void count_since(uint64_t since);

int64_t bytes_allocated(c10::Device device);

// From now on, a GPU's out-of-memory error also says what backward was keeping, and what to try.
void watch_gpus();

// Has the device's allocations announced to the room, for good. The device is the CPU or a CUDA GPU.
void announce_to(Room& room, c10::Device device);

// Runs an operator that asks for all the GPU memory that it could use and settles for less, as cuDNN's search for an
// algorithm does. What the budget has no room for is refused. If the operator cannot do without it, it is run again.
void with_optional_workspaces(c10::function_ref<void()> run);

}  // namespace allocators
}  // namespace safe_ops::recompute
