// What the emulated library exports: the back end, and switches for the emulator.
#pragma once

#include "../../csrc/backend.h"

#pragma GCC visibility push(default)
extern "C" {

const safe_ops::Backend* safe_ops_backend();

// The order of blocks in a grid, warps in a block and lanes in a warp: 0 is ascending, 1 is descending, and
// any other number seeds a shuffle.
void safe_ops_emulation_set_order(int order);

// Runs only the last `blocks` blocks of each grid, to reach the far end of a huge tensor. 0 runs them all.
void safe_ops_emulation_set_block_limit(int64_t blocks);

// How many kernels have been launched.
int64_t safe_ops_emulation_launches();
}
#pragma GCC visibility pop
