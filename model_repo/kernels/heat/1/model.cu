// Jacobi steps of the heat equation: each inner cell becomes the mean of its four neighbours.
//
// A block keeps one plate in shared memory for the whole launch, which may last for minutes. A
// thread has a strip of one column in registers, so it reads only the cells around that strip.
#include <tercet.cuh>

constexpr int STRIP = 16;
constexpr int STEPS_PER_LOOK = 64;

// `changes` gets each plate's largest change in the last step.
extern "C" __global__ void __launch_bounds__(1024)
diffuse(float* __restrict__ plates, float* __restrict__ changes, int height, int width, int steps,
        tercet::Cancel cancel) {
  extern __shared__ float plate[];
  const int x = threadIdx.x, top = threadIdx.y * STRIP, first = top * width + x;
  const int cells = x < width ? min(STRIP, height - top) : 0;
  // The cells of the strip that are not on an edge are those from `low` up to `high`.
  const int low = top == 0, high = 0 < x && x < width - 1 ? min(STRIP, height - 1 - top) : 0;
  float* const home = plates + (long long)blockIdx.x * height * width;
  float own[STRIP], change = 0;
#pragma unroll
  for (int i = 0; i < STRIP; ++i) {
    own[i] = i < cells ? home[first + i * width] : 0;
    if (i < cells) plate[first + i * width] = own[i];
  }
  if (x == 0 && top == 0) changes[blockIdx.x] = 0;

  for (int step = 0; step < steps; ++step) {
    if (step % STEPS_PER_LOOK == 0 && cancel.stops_block()) return;
    __syncthreads();
    float above = low == 0 && high > 0 ? plate[first - width] : 0;
    change = 0;
#pragma unroll
    for (int i = 0; i < STRIP; ++i) {
      const int at = first + i * width;
      const float old = own[i];
      if (low <= i && i < high) {
        const float below = i + 1 < STRIP ? own[(i + 1) % STRIP] : plate[at + width];
        own[i] = ((above + below) + (plate[at - 1] + plate[at + 1])) * 0.25f;
        change = fmaxf(change, fabsf(own[i] - old));
      }
      above = old;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < STRIP; ++i) {
      if (low <= i && i < high) plate[first + i * width] = own[i];
    }
  }

#pragma unroll
  for (int i = 0; i < STRIP; ++i) {
    if (i < cells) home[first + i * width] = own[i];
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    change = fmaxf(change, __shfl_xor_sync(~0u, change, lanes));
  }
  // Floats that are not negative have the same order as their bits.
  if (x % 32 == 0) atomicMax((unsigned*)&changes[blockIdx.x], __float_as_uint(change));
}
