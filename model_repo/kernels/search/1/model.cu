// Dot products of queries with every row of a matrix, and the best k for each query.
#include <tercet.cuh>

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;
constexpr int QUERIES = 8;  // For each block of `score`, so that a row is read once for all eight.
constexpr int ROWS = 4;     // For each warp at a time, so that a query is read once for all four.
constexpr int HELD = 8;     // Keys for each thread of `keep_best`.

// A score and its row as one number, which is larger for a better score, then for an earlier row.
// NaN is the worst score, and zero is no key at all.
using Key = unsigned long long;

__device__ Key key_of(float score, unsigned row) {
  const unsigned bits = __float_as_uint(score);
  const unsigned rank = score != score ? 0 : bits >> 31 ? ~bits : bits | 1u << 31;
  return (Key)rank << 32 | ~row;
}

__device__ float score_of(Key key) {
  const unsigned rank = key >> 32;
  return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank);
}

__device__ Key larger(Key a, Key b) { return a > b ? a : b; }

// One step of adding 32 sums across a warp at once: each lane hands half of its sums to a partner,
// and takes over the partner's share of the other half. That is 31 shuffles in all, and not 160.
template <int HALF>
__device__ void fold(float (&sums)[32], int lane) {
  const bool upper = lane & HALF;
#pragma unroll
  for (int i = 0; i < HALF; ++i) {
    const float kept = upper ? sums[i + HALF] : sums[i], given = upper ? sums[i] : sums[i + HALF];
    sums[i] = kept + __shfl_xor_sync(~0u, given, HALF);
  }
}

// A block scores `span` rows against eight queries. `quads` is the width in float4s.
extern "C" __global__ void __launch_bounds__(THREADS)
score(const float4* __restrict__ matrix, const float4* __restrict__ queries, Key* __restrict__ keys,
      int count, int query_count, int quads, int span, tercet::Cancel cancel) {
  extern __shared__ float4 tile[];
  const int first = blockIdx.x * QUERIES, present = min(QUERIES, query_count - first);
  const int thread = threadIdx.x, lane = thread % 32;
  for (int i = thread; i < QUERIES * quads; i += THREADS) {
    tile[i] = i < present * quads ? queries[first * quads + i] : make_float4(0, 0, 0, 0);
  }
  // The eight may be of different requests, and the block stays while any of them does.
  if (!__syncthreads_or(thread < present && !cancel.requested(first + thread))) return;

  const int start = blockIdx.y * span, end = min(count, start + span);
  for (int top = start + thread / 32 * ROWS; top < end; top += WARPS * ROWS) {
    float sums[QUERIES * ROWS] = {};
    for (int column = lane; column < quads; column += 32) {
      float4 v[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) v[r] = matrix[(long long)min(top + r, end - 1) * quads + column];
#pragma unroll
      for (int q = 0; q < QUERIES; ++q) {
        const float4 u = tile[q * quads + column];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          float& sum = sums[q * ROWS + r];
          sum = fmaf(u.x, v[r].x, fmaf(u.y, v[r].y, fmaf(u.z, v[r].z, fmaf(u.w, v[r].w, sum))));
        }
      }
    }
    fold<16>(sums, lane);
    fold<8>(sums, lane);
    fold<4>(sums, lane);
    fold<2>(sums, lane);
    fold<1>(sums, lane);
    const int query = lane / ROWS, row = top + lane % ROWS;  // Lane n now has the nth sum.
    if (query < present && row < end) {
      keys[(long long)(first + query) * count + row] = key_of(sums[0], row);
    }
  }
}

// A block takes a chunk of one query's keys, and writes the best k in order: as keys, or on the
// last pass as scores and indices. The chunk stays in registers, and each round takes one key out.
extern "C" __global__ void __launch_bounds__(THREADS)
keep_best(const Key* __restrict__ keys, int count, int k, Key* __restrict__ kept,
          float* __restrict__ scores, int* __restrict__ indices, tercet::Cancel cancel) {
  __shared__ Key leaders[2][WARPS];  // Rounds alternate, so that each needs only one barrier.
  const long long query = blockIdx.y;
  if (cancel.stops_block(query)) return;
  Key held[HELD], best = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int at = (blockIdx.x * HELD + i) * THREADS + threadIdx.x;
    held[i] = at < count ? keys[query * count + at] : 0;
    best = larger(best, held[i]);
  }

  for (int round = 0; round < k; ++round) {
    Key winner = best;
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      winner = larger(winner, __shfl_xor_sync(~0u, winner, lanes));
    }
    if (threadIdx.x % 32 == 0) leaders[round % 2][threadIdx.x / 32] = winner;
    __syncthreads();
    for (int warp = 0; warp < WARPS; ++warp) winner = larger(winner, leaders[round % 2][warp]);

    if (best == winner) {
      best = 0;
#pragma unroll
      for (int i = 0; i < HELD; ++i) best = held[i] < winner ? larger(best, held[i]) : best;
    }
    if (threadIdx.x == 0) {
      const long long at = (query * gridDim.x + blockIdx.x) * k + round;
      if (kept) {
        kept[at] = winner;
      } else {
        scores[at] = score_of(winner);
        indices[at] = ~(unsigned)winner;
      }
    }
  }
}
