// Bilinear resize to 224 by 224, with pixel centres at halves and no antialiasing. In the same
// pass it scales by ImageNet's mean and deviation, and turns interleaved bytes into planes.
//
// A block makes a band of one image, and a thread one column of it. So a warp's bytes come from few
// cache lines, and its stores are contiguous. Four pixels to a thread would spread each load wider.
#include <tercet.cuh>

constexpr int SIDE = 224;
constexpr int BAND = 32;

// The two source pixels that an output pixel lies between, and the second one's weight.
struct Tap {
  int near, far;
  float weight;
};

// In whole numbers, since a float would lose the fraction in a wide image.
__device__ Tap tap(int index, int size) {
  const int position = max((2 * index + 1) * size - SIDE, 0);
  const int near = position / (2 * SIDE);
  return {near, min(near + 1, size - 1), position % (2 * SIDE) / (2.0f * SIDE)};
}

__device__ float mix(float a, float b, float weight) { return a + weight * (b - a); }

extern "C" __global__ void __launch_bounds__(SIDE)
resize(const unsigned char* __restrict__ images, float* __restrict__ pixels, int height, int width,
       tercet::Cancel cancel) {
  __shared__ Tap lines[BAND];
  const long long row = blockIdx.y;
  const int x = threadIdx.x, top = blockIdx.x * BAND;
  if (x < BAND) lines[x] = tap(top + x, height);
  if (cancel.stops_block(row)) return;  // It is the barrier for `lines` too.

  const float mean[3] = {0.485f, 0.456f, 0.406f};
  const float gain[3] = {1 / 0.229f, 1 / 0.224f, 1 / 0.225f};
  const Tap across = tap(x, width);
  const int left = 3 * across.near, right = 3 * across.far;
  images += row * height * width * 3;
  pixels += (row * 3 * SIDE + top) * SIDE + x;
#pragma unroll 4
  for (int y = 0; y < BAND; ++y) {
    const Tap down = lines[y];
    const unsigned char* upper = images + 3LL * width * down.near;
    const unsigned char* lower = images + 3LL * width * down.far;
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      const float value = mix(mix(upper[left + c], upper[right + c], across.weight),
                              mix(lower[left + c], lower[right + c], across.weight), down.weight);
      pixels[(c * SIDE + y) * SIDE] = (value * (1 / 255.0f) - mean[c]) * gain[c];
    }
  }
}
