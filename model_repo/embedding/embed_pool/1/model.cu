// The mean of each sentence's unmasked token vectors, scaled to length one.
//
// A block takes a sentence. Its threads are COLUMNS wide, each with four elements of a vector, and
// GROUPS deep, each group with its share of the tokens. The mean and the sum point the same way,
// so nothing is divided by the count.
#include <tercet.cuh>

constexpr int COLUMNS = WIDTH / 4;
constexpr int GROUPS = 8;
static_assert(WIDTH % 128 == 0 && WIDTH <= 512, "a group is whole warps, and a block has 1024 at most");

extern "C" __global__ void __launch_bounds__(COLUMNS * GROUPS)
pool(const float4* __restrict__ hidden, const long long* __restrict__ mask,
     float4* __restrict__ output, int tokens, tercet::Cancel cancel) {
  __shared__ float4 partial[GROUPS][COLUMNS];
  __shared__ float squares[COLUMNS / 32];
  const long long row = blockIdx.x;
  const int column = threadIdx.x, group = threadIdx.y;
  if (cancel.stops_block(row)) return;

  hidden += row * tokens * COLUMNS + column;
  mask += row * tokens;
  float4 sum = make_float4(0, 0, 0, 0);
  // Multiplying by the mask, with no branch on it, keeps four loads in flight.
#pragma unroll 4
  for (int token = group; token < tokens; token += GROUPS) {
    const float4 v = hidden[(long long)token * COLUMNS];
    const float weight = mask[token];
    sum = make_float4(sum.x + weight * v.x, sum.y + weight * v.y, sum.z + weight * v.z,
                      sum.w + weight * v.w);
  }
  partial[group][column] = sum;
  __syncthreads();

  if (group == 0) {
    for (int other = 1; other < GROUPS; ++other) {
      const float4 v = partial[other][column];
      sum = make_float4(sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w);
    }
    float square = sum.x * sum.x + sum.y * sum.y + sum.z * sum.z + sum.w * sum.w;
    for (int lanes = 16; lanes > 0; lanes /= 2) square += __shfl_xor_sync(~0u, square, lanes);
    if (column % 32 == 0) squares[column / 32] = square;
  }
  __syncthreads();

  if (group == 0) {
    float square = 0;
    for (int warp = 0; warp < COLUMNS / 32; ++warp) square += squares[warp];
    const float scale = 1 / fmaxf(sqrtf(square), 1e-12f);
    output[row * COLUMNS + column] =
        make_float4(sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale);
  }
}
