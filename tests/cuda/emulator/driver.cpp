// A libcuda.so.1 with no GPU behind it, declared by NVIDIA's own cuda.h.
//
// Each stream is a thread, so work really ends later than it is queued. It is stricter than a real
// driver where that finds mistakes: new memory holds rubbish, a copy must be within one allocation
// and from pinned memory, and a launch fails where a real one would stop to grow the threads' stacks.
// A module is the path of a library that nvcc.py has built. GPU 2 is full, and GPU 3 loads no module.
#include <cuda.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>

using Lock = std::unique_lock<std::mutex>;
using Allocations = std::map<CUdeviceptr, size_t>;
struct CUstream_st { std::deque<std::function<void()>> queue; size_t queued = 0, done = 0; };
struct CUevent_st { CUstream stream; size_t after; std::chrono::steady_clock::time_point time; };
struct CUfunc_st { void (*launch)(const unsigned*, const char*); int stack, shared_limit = 48 << 10; };

static constexpr size_t TOTAL = 1 << 30;
static auto& mutex = *new std::mutex;  // Never destroyed, since the streams outlive `exit`.
static auto& changed = *new std::condition_variable;
static Allocations device, pinned;
static size_t used, stack_limit;
static CUdevice retained;
static CUresult fault;  // As on a GPU, it is the answer to everything after it.
static struct sigaction earlier[NSIG];
static thread_local sigjmp_buf* rescue;
static thread_local int contexts;

#define ENTER \
  Lock lock(mutex); \
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT; \
  if (fault) return fault
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define OK return CUDA_SUCCESS

static void on_crash(int number) {
  if (rescue) siglongjmp(*rescue, number);
  sigaction(number, &earlier[number], nullptr);  // It was not a kernel. Let it crash again.
}

static void serve(CUstream stream) {
  sigjmp_buf place;
  if (int number = sigsetjmp(*(rescue = &place), 1)) {
    Lock lock(mutex);
    fault = number == SIGSEGV ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_ILLEGAL_INSTRUCTION;
    return changed.notify_all();
  }
  for (;;) {
    Lock lock(mutex);
    changed.wait(lock, [&] { return !stream->queue.empty(); });
    auto& work = stream->queue.front();
    lock.unlock(), work(), lock.lock();
    stream->queue.pop_front(), ++stream->done, changed.notify_all();
  }
}

static CUresult enqueue(CUstream stream, std::function<void()> work) {
  REQUIRE(stream);
  stream->queue.push_back(work), ++stream->queued, changed.notify_all();
  OK;
}

static bool holds(const Allocations& allocations, CUdeviceptr start, size_t size) {
  auto found = allocations.upper_bound(start);
  return found != allocations.begin() && (--found, start + size <= found->first + found->second);
}

static CUresult allocate(Allocations& allocations, void** start, size_t size) {
  REQUIRE(size);
  if (size > TOTAL - used || posix_memalign(start, 256, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(*start, 0xff, std::min(size, size_t{4} << 20));
  used += allocations[(CUdeviceptr)*start] = size;
  OK;
}

static CUresult release(Allocations& allocations, CUdeviceptr start) {
  REQUIRE(allocations.count(start));
  used -= allocations.extract(start).mapped(), free((void*)start);
  OK;
}

CUresult cuInit(unsigned) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return CUDA_ERROR_NO_DEVICE;
  struct sigaction action = {};
  action.sa_handler = on_crash;
  static bool once = [&] {
    for (int number : {SIGSEGV, SIGILL, SIGTRAP}) sigaction(number, &action, &earlier[number]);
    return true;
  }();
  OK;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  static const std::map<int, const char*> texts = {
      {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
      {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
      {CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"},
      {CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"},
      {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
      {CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"},
      {CUDA_ERROR_ILLEGAL_INSTRUCTION, "a misaligned address, or a shuffle of part of a warp"}};
  *text = texts.count(error) ? texts.at(error) : "not emulated";
  OK;
}

CUresult cuDeviceGetCount(int* count) { *count = 4; OK; }
CUresult cuDeviceGet(CUdevice* gpu, int number) { REQUIRE(number < 4); *gpu = number; OK; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { strncpy(name, "emulated", size); OK; }
CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) { *major = 9, *minor = 0; OK; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  *context = (CUcontext)&used, retained = gpu + atoi(getenv("CUDA_VISIBLE_DEVICES"));
  return retained == 2 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { OK; }
CUresult cuCtxPushCurrent(CUcontext) { ++contexts; OK; }
CUresult cuCtxPopCurrent(CUcontext*) { REQUIRE(contexts); --contexts; OK; }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { ENTER; *value = stack_limit; OK; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { ENTER; REQUIRE(limit == CU_LIMIT_STACK_SIZE); stack_limit = value; OK; }
CUresult cuCtxSynchronize() { ENTER; OK; }  // The backend calls it only while no stream has work.

CUresult cuMemGetInfo(size_t* left, size_t* total) { ENTER; *left = (*total = TOTAL) - used; OK; }
CUresult cuMemAlloc(CUdeviceptr* at, size_t size) { ENTER; return allocate(device, (void**)at, size); }
CUresult cuMemFree(CUdeviceptr at) { ENTER; return release(device, at); }
CUresult cuMemHostAlloc(void** at, size_t size, unsigned) { ENTER; return allocate(pinned, at, size); }
CUresult cuMemFreeHost(void* at) { ENTER; return release(pinned, (CUdeviceptr)at); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* at, void* host, unsigned) { *at = (CUdeviceptr)host; OK; }

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  ENTER; REQUIRE(holds(device, to, size));
  memcpy((void*)to, from, size);
  OK;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  ENTER; REQUIRE(holds(device, to, size) && holds(pinned, (CUdeviceptr)from, size));
  return enqueue(stream, [=] { memcpy((void*)to, from, size); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER; REQUIRE(holds(pinned, (CUdeviceptr)to, size) && holds(device, from, size));
  return enqueue(stream, [=] { memcpy(to, (void*)from, size); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER; REQUIRE(holds(device, to, size) && holds(device, from, size));
  return enqueue(stream, [=] { memcpy((void*)to, (void*)from, size); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  ENTER; REQUIRE(holds(device, to, size));
  return enqueue(stream, [=] { memset((void*)to, value, size); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  ENTER;
  std::thread(serve, *stream = new CUstream_st).detach();
  OK;
}

CUresult cuStreamDestroy(CUstream) { OK; }
CUresult cuEventCreate(CUevent* event, unsigned) { ENTER; *event = new CUevent_st{}; OK; }
CUresult cuEventDestroy(CUevent) { OK; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER; REQUIRE(stream);
  event->stream = stream, event->after = stream->queued;
  return enqueue(stream, [=] { event->time = std::chrono::steady_clock::now(); });
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER;
  changed.wait(lock, [&] { return fault || !event->stream || event->stream->done > event->after; });
  return fault;
}

CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) {
  *ms = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  OK;
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  ENTER;
  if (retained == 3) return CUDA_ERROR_INVALID_IMAGE;
  const std::string marker = "emulated by ";  // nvcc.py puts this after the real cubin.
  const char* path = (const char*)image;
  while (strncmp(path, marker.c_str(), marker.size())) ++path;
  if (!(*module = (CUmodule)dlopen(path + marker.size(), RTLD_NOW))) puts(dlerror()), abort();
  OK;
}

CUresult cuModuleUnload(CUmodule) { OK; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  void* launch = dlsym(module, (std::string("launch_") + name).c_str());
  *function = new CUfunc_st{(decltype(CUfunc_st::launch))launch, *(int*)dlsym(module, "stack_bytes")};
  return launch ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  ENTER; REQUIRE(attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
  *value = function->stack;
  OK;
}

CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { ENTER; OK; }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER; REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 64 << 10);
  function->shared_limit = value;
  OK;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream, void**, void** extra) {
  ENTER; REQUIRE(gx && gy && gz && gy < 65536 && gz < 65536 && shared <= function->shared_limit);
  REQUIRE(bx && by && bz && bz <= 64 && 1.0 * bx * by * bz <= 1024 && function->stack <= stack_limit);
  const std::string packed((const char*)extra[1], *(size_t*)extra[3]);
  const unsigned shape[] = {gx, gy, gz, bx, by, bz};
  return enqueue(stream, [=, launch = function->launch] { launch(shape, packed.data()); });
}
