/* The fortified longjmp refuses to move between stacks, which is its whole use here. */
#undef _FORTIFY_SOURCE
#include "emulator.h"

#include <setjmp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

/* Work is done at once, but what the host would see of it is held back until it waits. */
struct Stream {
    std::vector<std::function<void()>> results;
    bool spoiled; /* the source of an upload changed before it was waited for */
};

struct Event {
    std::chrono::steady_clock::time_point time;
    bool passed;
};

namespace {

/* ---- Device memory. */

const char *const MEGABYTES = getenv("GPUREADY_EMULATED_MB"); /* so that tests can run short */
const size_t CAPACITY = (MEGABYTES ? strtoull(MEGABYTES, nullptr, 10) : 4000) * 1000000;
constexpr size_t GUARD = 256, HUGE_PAGE = 2 << 20;
constexpr int POISON = 0xff; /* NaN as a float, a half or a bfloat */

std::recursive_mutex device_lock;
char *device;
size_t used;
std::map<const char *, size_t> allocations;
cudaError_t last_error;

/* On huge pages, because every launch and copy changes the protection of all that is in use. */
char *map_device() {
    void *start = mmap(nullptr, CAPACITY + HUGE_PAGE, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
    madvise(start, CAPACITY + HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return (char *)(((uintptr_t)start + HUGE_PAGE - 1) & -HUGE_PAGE);
}

/* While one of these lives, its thread has the device to itself and may touch its memory. */
class Access {
    std::lock_guard<std::recursive_mutex> held{device_lock};

    static void protect(int protection) {
        if (used && mprotect(device, (used + HUGE_PAGE - 1) & -HUGE_PAGE, protection)) abort();
    }

  public:
    Access() { protect(PROT_READ | PROT_WRITE); }
    ~Access() { protect(PROT_NONE); }
};

/* ---- Threads. */

constexpr unsigned WARP = 32, MAX_THREADS = 256, MAX_GRID_HEIGHT = 65535;
constexpr size_t STACK_BYTES = 64 << 10;

enum class Stop { shuffle, barrier, exit, mixed };

/* Switching is most of the emulator's time, and the compiler's own jumps are the faster. */
#ifdef __x86_64__
using Jump = void *[5];
#define SAVE(jump) __builtin_setjmp(jump)
/* Through a pointer, so that the caller assumes nothing of what runs before it is resumed. */
void (*volatile RESUME)(void **) = [](void **jump) { __builtin_longjmp(jump, 1); };
#else
using Jump = jmp_buf;
#define SAVE(jump) _setjmp(jump)
#define RESUME(jump) _longjmp(jump, 1)
#endif

struct Fiber {
    Jump resume;
    bool started;
    Stop stop;
    uint32_t offered, published;
    /* The odd size keeps the fibers' stacks from all falling in one set of the CPU's cache. */
    alignas(16) char stack[STACK_BYTES + 64];
} fibers[MAX_THREADS];

bool was_misaligned;
Jump scheduler;
const std::function<void()> *kernel_body;

/* swapcontext() makes a system call at every switch, so it is used only to start a fiber. */
__attribute__((noinline)) void yield(Stop stop) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.stop = stop;
    if (!SAVE(fiber.resume)) RESUME(scheduler);
}

void fiber_main() {
    for (;; yield(Stop::exit)) (*kernel_body)();
}

__attribute__((noinline)) void start(Fiber &fiber) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&context, fiber_main, 0);
    fiber.started = true;
    setcontext(&context);
}

__attribute__((noinline)) void run_thread() {
    if (SAVE(scheduler)) return;
    Fiber &fiber = fibers[threadIdx.x];
    if (fiber.started) RESUME(fiber.resume);
    else start(fiber);
}

Stop run_warp(unsigned first) {
    Fiber *lanes = fibers + first;
    for (;;) {
        for (threadIdx.x = first; threadIdx.x < first + WARP; threadIdx.x++) run_thread();
        for (Fiber *lane = lanes; lane < lanes + WARP; lane++) {
            if (lane->stop != lanes->stop) return Stop::mixed;
            lane->published = lane->offered;
        }
        if (lanes->stop != Stop::shuffle) return lanes->stop;
    }
}

/* False if the threads did not all reach the same barriers and shuffles. */
bool run_block(unsigned threads) {
    /* Every other block runs its warps backwards, to expose races in both directions. */
    bool backwards = (blockIdx.x + blockIdx.y) % 2;
    for (;;) {
        Stop stop = Stop::mixed;
        for (unsigned i = 0; i < threads; i += WARP) {
            Stop reached = run_warp(backwards ? threads - WARP - i : i);
            if (reached == Stop::mixed || (i && reached != stop)) return false;
            stop = reached;
        }
        if (stop == Stop::exit) return true;
    }
}

cudaError_t run_blocks(unsigned threads) {
    if (!gridDim.x || !gridDim.y || gridDim.y > MAX_GRID_HEIGHT || !threads || threads % WARP ||
        threads > MAX_THREADS)
        return cudaErrorInvalidConfiguration;
    Access access;
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
            if (!run_block(threads)) return cudaErrorLaunchFailure;
    return std::exchange(was_misaligned, false) ? cudaErrorMisalignedAddress : cudaSuccess;
}

/* In the order of cudaError_t. */
const char *const ERRORS[][2] = {
    {"cudaSuccess", "no error"},
    {"cudaErrorInvalidValue", "emulated: a copy or free is out of bounds, backwards or too early"},
    {"cudaErrorInvalidConfiguration", "emulated: the grid or block has an impossible size"},
    {"cudaErrorMemoryAllocation", "emulated: out of device memory"},
    {"cudaErrorNoKernelImageForDevice", "emulated: no kernel image"},
    {"cudaErrorIllegalAddress", "emulated: a kernel got host memory or wrote out of bounds"},
    {"cudaErrorMisalignedAddress", "emulated: a vector load from a misaligned address"},
    {"cudaErrorLaunchFailure", "emulated: threads diverged at a barrier or shuffle"},
    {"cudaErrorNotReady", "emulated: an event was read before it was waited for"},
};

} // namespace

void __syncthreads() { yield(Stop::barrier); }

void emulator::misaligned() { was_misaligned = true; }

uint32_t emulator::exchange(uint32_t value, int lane_mask) {
    fibers[threadIdx.x].offered = value;
    yield(Stop::shuffle);
    return fibers[threadIdx.x ^ (lane_mask % WARP)].published;
}

void emulator::run_grid(dim3 grid, unsigned threads, bool arguments_valid,
                        const std::function<void()> &body) {
    gridDim = grid;
    blockDim = threads;
    kernel_body = &body;
    last_error = arguments_valid ? run_blocks(threads) : cudaErrorIllegalAddress;
}

bool emulator::on_device(const void *memory, size_t bytes) {
    std::lock_guard<std::recursive_mutex> held(device_lock);
    auto found = allocations.upper_bound((const char *)memory);
    if (found == allocations.begin()) return false;
    --found;
    return (uintptr_t)memory + bytes <= (uintptr_t)found->first + found->second;
}

const char *cudaGetErrorName(cudaError_t error) { return ERRORS[error][0]; }
const char *cudaGetErrorString(cudaError_t error) { return ERRORS[error][1]; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = {"emulated on the CPU", CAPACITY, 0, 0};
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = CAPACITY - used;
    *total = CAPACITY;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory) {
    attributes->type =
        emulator::on_device(memory, 1) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    std::lock_guard<std::recursive_mutex> held(device_lock);
    if (!device) device = map_device();
    size_t span = (bytes / GUARD + 3) * GUARD; /* a guard on each side */
    /* As a driver does, give anything large whole pages. */
    if (span > HUGE_PAGE / 2) span = (span + HUGE_PAGE - 1) & -HUGE_PAGE;
    if (!device || span > CAPACITY - used) return cudaErrorMemoryAllocation;
    char *start = device + std::exchange(used, used + span);
    Access access;
    memset(start, POISON, span);
    allocations[start + GUARD] = bytes;
    *memory = start + GUARD;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    Access access;
    auto allocation = allocations.extract((const char *)memory);
    if (!allocation) return cudaErrorInvalidValue;
    for (const char *guard : {allocation.key() - GUARD, allocation.key() + allocation.mapped()})
        if (std::count(guard, guard + GUARD, (char)POISON) != GUARD) return cudaErrorIllegalAddress;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    Access access;
    bool upload = kind == cudaMemcpyHostToDevice;
    const void *device_side = upload ? to : from, *host_side = upload ? from : to;
    if (!emulator::on_device(device_side, bytes) || emulator::on_device(host_side, 1))
        return cudaErrorInvalidValue;
    std::vector<char> copy((const char *)from, (const char *)from + bytes);
    if (upload) {
        memcpy(to, from, bytes);
        stream->results.push_back(
            [=] { stream->spoiled |= memcmp(from, copy.data(), bytes) != 0; });
    } else {
        stream->results.push_back([=] { memcpy(to, copy.data(), bytes); });
    }
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, int) {
    *stream = new Stream();
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    for (const auto &deliver : std::exchange(stream->results, {})) deliver();
    return std::exchange(stream->spoiled, false) ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = new Event(), cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    *event = {std::chrono::steady_clock::now(), false};
    stream->results.push_back([=] { event->passed = true; });
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return start->passed && end->passed ? cudaSuccess : cudaErrorNotReady;
}
