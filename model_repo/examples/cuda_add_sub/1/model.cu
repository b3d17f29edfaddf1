// The sum and the difference of two arrays, four elements to a thread.
//
// It is one pass over memory, which ends too soon for a look at the cancel flags to pay.

extern "C" __global__ void add_sub(const float* __restrict__ a, const float* __restrict__ b,
                                   float* __restrict__ sum, float* __restrict__ difference,
                                   long long count) {
  const long long quad = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (4 * quad + 4 <= count) {
    // Every array starts on a multiple of 256 bytes, so it can be read as float4.
    const float4 x = reinterpret_cast<const float4*>(a)[quad];
    const float4 y = reinterpret_cast<const float4*>(b)[quad];
    reinterpret_cast<float4*>(sum)[quad] = make_float4(x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w);
    reinterpret_cast<float4*>(difference)[quad] =
        make_float4(x.x - y.x, x.y - y.y, x.z - y.z, x.w - y.w);
  } else {
    for (long long i = 4 * quad; i < count; ++i) {
      sum[i] = a[i] + b[i];
      difference[i] = a[i] - b[i];
    }
  }
}
