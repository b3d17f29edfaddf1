// Bilinear resize to 224 by 224, with pixel centres at halves and no antialiasing. In the same
// pass it scales by ImageNet's mean and deviation, and turns interleaved bytes into planes.
//
// A block makes a band of 32 lines of one image, and a thread four neighbouring pixels at a time.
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

extern "C" __global__ void resize(const unsigned char* __restrict__ images,
                                  float4* __restrict__ pixels, int height, int width,
                                  tercet::Cancel cancel) {
  const long long row = blockIdx.y;
  if (cancel.stops_block(row)) return;
  const float mean[3] = {0.485f, 0.456f, 0.406f};
  const float gain[3] = {1 / 0.229f, 1 / 0.224f, 1 / 0.225f};
  const unsigned char* image = images + row * height * width * 3;
  Tap across[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) across[i] = tap(4 * threadIdx.x + i, width);

  for (int y = blockIdx.x * BAND + threadIdx.y; y < (blockIdx.x + 1) * BAND; y += blockDim.y) {
    const Tap down = tap(y, height);
    const unsigned char* upper = image + 3LL * width * down.near;
    const unsigned char* lower = image + 3LL * width * down.far;
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      float out[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int left = 3 * across[i].near + channel, right = 3 * across[i].far + channel;
        const float value = mix(mix(upper[left], upper[right], across[i].weight),
                                mix(lower[left], lower[right], across[i].weight), down.weight);
        out[i] = (value * (1 / 255.0f) - mean[channel]) * gain[channel];
      }
      pixels[((row * 3 + channel) * SIDE + y) * (SIDE / 4) + threadIdx.x] =
          make_float4(out[0], out[1], out[2], out[3]);
    }
  }
}
