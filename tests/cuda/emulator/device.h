// Enough of CUDA C++ for g++ to compile a .cu file unchanged, and run it on one CPU thread.
//
// Blocks run one after another, and each of a block's threads is a fiber. A warp runs as far as it
// can before the next one starts, so a missing barrier gives wrong answers.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ thread_local

struct uint3 { unsigned x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };
static thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
struct Fiber { jmp_buf place; State state; bool born; unsigned shuffles; };
static thread_local Fiber *fibers, *current;
static thread_local jmp_buf scheduler;
static thread_local unsigned long long offered[2][32];
static thread_local int votes, verdict;
static thread_local void (*body)(const char*);
static thread_local const char* arguments;

static void yield(State state) {
  current->state = state;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

static void live() {
  for (;;) body(arguments), yield(DONE);
}

static void resume(unsigned index) {
  current = &fibers[index];
  threadIdx = {index % blockDim.x, index / blockDim.x % blockDim.y, index / blockDim.x / blockDim.y};
  if (_setjmp(scheduler)) return;
  if (current->born) _longjmp(current->place, 1);  // Unlike swapcontext, it makes no system call.
  current->born = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(1 << 16), 0, 1 << 16};
  makecontext(&context, live, 0);
  setcontext(&context);
}

static void run_block(unsigned count) {
  for (unsigned i = 0; i < count; ++i) fibers[i].state = READY, fibers[i].shuffles = 0;
  for (bool waiting = true; waiting; verdict = votes, votes = 0) {
    waiting = false;
    for (unsigned warp = 0; warp < count; warp += 32) {
      unsigned shuffling;
      do {
        shuffling = 0;
        for (unsigned i = warp; i < warp + 32 && i < count; ++i) {
          if (fibers[i].state != DONE) resume(i);
          shuffling += fibers[i].state == AT_SHUFFLE;
          waiting |= fibers[i].state == AT_BARRIER;
        }
        if (shuffling % 32) __builtin_trap();  // Only shuffles of whole warps are emulated.
      } while (shuffling);
    }
  }
}

static void run_grid(void (*kernel)(const char*), const unsigned* shape, const char* packed) {
  if (!fibers) fibers = (Fiber*)calloc(1024, sizeof(Fiber));
  body = kernel, arguments = packed;
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], shape[5]};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
        run_block(blockDim.x * blockDim.y * blockDim.z);
}

// Arguments are unpacked by the kernel's C++ type, which checks the backend's reading of the cubin.
// Each is aligned by its address in the constant bank, where sm_90 puts the first at 0x210.
template <class T>
T take(const char* packed, size_t& at) {
  T value;
  at += -(0x210 + at) % alignof(T);
  memcpy(&value, packed + at, sizeof(T));
  return at += sizeof(T), value;
}

template <class... T>
void call(void (*kernel)(T...), const char* packed) {
  struct InOrder { InOrder(void (*kernel)(T...), T... values) { kernel(values...); } };
  size_t at = 0;
  InOrder{kernel, take<T>(packed, at)...};
}

}  // namespace emulator

#define EXPORT(name)                                                              \
  extern "C" void launch_##name(const unsigned* shape, const char* packed) {      \
    emulator::run_grid([](const char* p) { emulator::call(name, p); }, shape, packed); \
  }

inline int __syncthreads_or(int vote) {
  emulator::votes |= vote != 0;
  emulator::yield(emulator::AT_BARRIER);
  return emulator::verdict;
}

inline void __syncthreads() { __syncthreads_or(0); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  using namespace emulator;
  const unsigned lane = (current - fibers) % 32;
  auto* slots = offered[current->shuffles++ % 2];
  memcpy(&slots[lane], &value, sizeof(T));
  yield(AT_SHUFFLE);
  memcpy(&value, &slots[lane ^ mask], sizeof(T));
  return value;
}

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T atomicAdd(T* at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
template <class T> T atomicMax(T* at, T value) { T old = *at; return *at = max(old, value), old; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline void __nanosleep(unsigned nanoseconds) { usleep(nanoseconds / 1000); }
