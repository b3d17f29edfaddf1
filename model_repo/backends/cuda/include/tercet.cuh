// How a running kernel learns that its callers have left.
//
// The flags are in host memory, so each look crosses the bus. Have one thread of a block look, and
// only once in every 100 microseconds of work or so.
#pragma once

namespace tercet {

// A kernel's parameter, passed by value. Once a flag is up, it stays up.
struct Cancel {
  const volatile int* flags;  // One for the whole batch, then one for each of its rows.
  long long rows;             // Zero for a model without a max_batch_size.

  // Whether every request in the batch has left.
  __device__ bool requested() const { return flags[0] != 0; }

  // Whether the request that owns this row of the batch has left. For any other number, whether
  // all have, so a kernel needs no change when its model does not batch.
  __device__ bool requested(long long row) const {
    return flags[0 <= row && row < rows ? row + 1 : 0] != 0;
  }

  // The same, with one answer for a whole block. Each is a barrier, which all of the block's
  // threads must reach. Threads that looked for themselves could disagree, and miss a barrier.
  __device__ bool stops_block() const { return stops_block(-1); }

  __device__ bool stops_block(long long row) const {
    const bool first = threadIdx.x == 0 && threadIdx.y == 0 && threadIdx.z == 0;
    return __syncthreads_or(first && requested(row)) != 0;
  }
};

}  // namespace tercet
