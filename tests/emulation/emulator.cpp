// Runs a CUDA grid on one host thread: a block at a time, with a fiber for each of its threads.
//
// A thread runs until it must wait, and a warp until all its threads are at a barrier or have returned.
// Running that far ahead is what exposes a missing barrier: in one order or another, a read comes before its
// write.
#include <cuda_runtime.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "controls.h"
#include "fiber.h"

constexpr size_t kSharedBytes = 48 << 10;

dim3 threadIdx, blockIdx, blockDim;
double2 shared_memory[kSharedBytes / sizeof(double2)];

namespace emulation {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;

enum class State { Ready, AtShuffle, AtBarrier, Returned };

void thread_body();

struct Thread {
  Fiber fiber{thread_body};
  State state = State::Returned;
  uint64_t offered = 0, received = 0;
  int distance = 0;
};

std::mutex mutex;  // held for a launch, and guards all that follows
std::deque<Thread> threads;
Fiber scheduler;
const std::function<void()>* running;
const char* first_fault;
int order;
std::minstd_rand generator;
int64_t block_limit, launches;

thread_local const char* last_error;

void wait(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  thread.fiber.switch_to(scheduler);
}

void thread_body() {
  for (;;) {
    (*running)();
    wait(State::Returned);
  }
}

std::vector<unsigned> in_order(unsigned begin, unsigned end) {
  std::vector<unsigned> indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  if (order == 1) {
    std::reverse(indices.begin(), indices.end());
  } else if (order != 0) {
    std::shuffle(indices.begin(), indices.end(), generator);
  }
  return indices;
}

// Completes the shuffle that the warp's threads wait at, if there is one.
bool exchange(unsigned first) {
  unsigned waiting = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    Thread& thread = threads[first + lane];
    if (thread.state != State::AtShuffle) continue;
    thread.received = threads[first + (lane ^ thread.distance) % kWarp].offered;
    thread.state = State::Ready;
    ++waiting;
  }
  if (waiting % kWarp) fault("part of a warp missed a shuffle");
  return waiting;
}

// Lets the threads at a barrier go on, if there are any.
bool release_barrier() {
  unsigned waiting = 0;
  for (unsigned t = 0; t < blockDim.x; ++t) {
    if (threads[t].state == State::AtBarrier) threads[t].state = State::Ready, ++waiting;
  }
  if (waiting % blockDim.x) fault("part of a block missed a barrier");
  return waiting;
}

void run_warp(unsigned first) {
  const std::vector<unsigned> members = in_order(first, first + kWarp);
  do {
    for (const unsigned t : members) {
      if (threads[t].state != State::Ready) continue;
      threadIdx.x = t;
      scheduler.switch_to(threads[t].fiber);
    }
  } while (exchange(first));
}

void run_block(size_t shared_bytes) {
  std::memset(shared_memory, 0xff, shared_bytes);  // NaN, in every floating-point type
  for (unsigned t = 0; t < blockDim.x; ++t) threads[t].state = State::Ready;
  do {
    for (const unsigned warp : in_order(0, blockDim.x / kWarp)) run_warp(warp * kWarp);
  } while (release_barrier());
}

bool is_valid(const cudaLaunchConfig_t& config) {
  const unsigned size = config.blockDim.x;
  return config.gridDim.x > 0 && size > 0 && size <= kMostThreads && size % kWarp == 0 &&
         config.dynamicSmemBytes <= kSharedBytes;
}

}  // namespace

void fault(const char* what) {
  if (!first_fault) first_fault = what;
}

uint64_t shuffle_xor(unsigned lanes, uint64_t value, int distance) {
  if (lanes != 0xffffffffu) fault("only shuffles of a whole warp are emulated");
  Thread& thread = threads[threadIdx.x];
  thread.offered = value;
  thread.distance = distance;
  wait(State::AtShuffle);
  return thread.received;
}

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  if (!is_valid(config)) {
    last_error = "invalid launch configuration";
    return cudaErrorLaunchFailure;
  }
  const std::lock_guard<std::mutex> lock(mutex);
  ++launches;
  running = &kernel;
  first_fault = nullptr;
  blockDim = config.blockDim;
  while (threads.size() < blockDim.x) threads.emplace_back();
  ASAN_POISON_MEMORY_REGION(shared_memory, kSharedBytes);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, config.dynamicSmemBytes);

  const unsigned blocks = config.gridDim.x;
  const unsigned first = block_limit && block_limit < blocks ? blocks - unsigned(block_limit) : 0;
  for (const unsigned block : in_order(first, blocks)) {
    blockIdx.x = block;
    run_block(config.dynamicSmemBytes);
  }
  last_error = first_fault;
  return first_fault ? cudaErrorLaunchFailure : cudaSuccess;
}

}  // namespace emulation

void __syncthreads() {
  emulation::wait(emulation::State::AtBarrier);
}

// A launch returns its own error, and leaves none behind.
cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) {
  return emulation::last_error;
}

void safe_ops_emulation_set_order(int order) {
  const std::lock_guard<std::mutex> lock(emulation::mutex);
  emulation::order = order;
  emulation::generator.seed(unsigned(order));
}

void safe_ops_emulation_set_block_limit(int64_t blocks) {
  const std::lock_guard<std::mutex> lock(emulation::mutex);
  emulation::block_limit = blocks;
}

int64_t safe_ops_emulation_launches() {
  const std::lock_guard<std::mutex> lock(emulation::mutex);
  return emulation::launches;
}
