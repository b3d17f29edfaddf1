// A kernel that does what each row's number says.
#include <tercet.cuh>

#if __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "an H100's own instructions are out of reach"
#endif

enum Order { UNTIL_CANCELLED = -1, FOR_EVER = -2, CRASH = -3 };

// It doubles any other number, unless that row's flag is up. `counters` counts the rows that it has
// begun, and those that a flag has stopped.
extern "C" __global__ void obey(const float* x, float* y, int width, int* counters, tercet::Cancel cancel) {
  const int row = blockIdx.x;
  const float order = x[row * width];
  atomicAdd(&counters[0], 1);
  if (order == CRASH) *(volatile float*)(long long)(8 * width) = 0;
  while (*(const volatile float*)&x[row * width] == FOR_EVER) __nanosleep(200000);
  while (order == UNTIL_CANCELLED && !cancel.requested(row)) __nanosleep(200000);
  if (cancel.requested(row)) {
    atomicAdd(&counters[1], 1);
    return;
  }
  for (int i = row * width; i < (row + 1) * width; ++i) y[i] = 2 * x[i];
}

// It shows the arguments that it was given. It leaves the last element alone, and needs a stack.
extern "C" __global__ void echo(bool b, double* y, short h, float f, const int* absent, int i,
                                double d, long long q, const char* unused) {
  const double given[] = {1.0 * b, 1.0 * h, f, absent ? *absent : -1.0, 1.0 * i, d, 1.0 * q};
  y[threadIdx.x] = given[threadIdx.x];
}
