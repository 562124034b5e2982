// CUDA C++ for a host compiler, for kernels that use barriers, shuffles and shared memory.
// Each thread of a block is a fiber, which runs until it has to wait for others. The order of warps
// and of lanes changes from block to block, so that a missing barrier gives wrong bytes, and the order
// of blocks from launch to launch.
#include <cstdio>
#include <cstdlib>
#ifndef __x86_64__
#include <ucontext.h>
#endif

#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __builtin_assume(condition)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static struct { unsigned x, y; } blockIdx, threadIdx, gridDim;

namespace fibers {
constexpr unsigned MAX_THREADS = 256, STACK_BYTES = (64 << 10) + 320;  // spread over the cache
enum State { AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };

// Every parameter is 64 bits wide, so the calling convention ignores any that a kernel lacks.
using W = long long;
using Kernel = void (*)(W, W, W, W, W, W, W, W, W, W, W, W, W);
static Kernel kernel;
static const W* words;
static State state;
static unsigned votes, verdict, turn, lane_values[2][32], blocks_run;
alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
static void run_threads();

#ifdef __x86_64__  // swapcontext makes a system call, which would take most of the time
using Context = void*;
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(Context* from, Context* to);
asm(".pushsection .text\n switch_fiber:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "pop %rax; jmp *%rax\n .popsection");
static void prepare(Context& context, char* stack) {
  void** top = (void**)(stack + STACK_BYTES);
  top[-2] = (void*)run_threads;
  context = top - 8;
}
#else
using Context = ucontext_t;
static void switch_fiber(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context& context, char* stack) {
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_size = STACK_BYTES};
  makecontext(&context, run_threads, 0);
}
#endif
static Context scheduler, contexts[MAX_THREADS];

static void wait(State why) {
  state = why;
  switch_fiber(&contexts[threadIdx.x], &scheduler);
}

__attribute__((no_sanitize("undefined"))) static void run_threads() {
  for (;;) {
    const W* w = words;
    kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12]);
    wait(FINISHED);
  }
}

// Runs `count` parts, forward or backward. All must stop for the same reason.
template <typename Part>
static State run_all(unsigned count, bool backward, Part part) {
  const State first = part(backward ? count - 1 : 0);
  for (unsigned i = 1; i < count; ++i) {
    if (part(backward ? count - 1 - i : i) == first) continue;
    fputs("threads disagree about a barrier\n", stderr);
    abort();
  }
  return first;
}

static void run_block(unsigned threads) {
  const unsigned order = blocks_run++ * 0x9E3779B9u >> 30;
  const auto run_warp = [&](unsigned warp) {
    const auto run_lane = [&](unsigned lane) {
      threadIdx.x = 32 * warp + lane;
      switch_fiber(&scheduler, &contexts[threadIdx.x]);
      return state;
    };
    while (run_all(threads < 32 ? threads : 32, order & 1, run_lane) == AT_WARP_BARRIER) turn ^= 1;
    return state;
  };
  while (run_all((threads + 31) / 32, order & 2, run_warp) != FINISHED) verdict = votes, votes = 0;
}
}  // namespace fibers

extern "C" void launch(fibers::Kernel kernel, unsigned x, unsigned y, unsigned threads,
                       const fibers::W* words) {
  static unsigned prepared = 0;
  for (; prepared < threads; ++prepared) {
    fibers::prepare(fibers::contexts[prepared], fibers::stacks[prepared]);
  }
  fibers::kernel = kernel;
  fibers::words = words;
  gridDim = {x, y};
  static unsigned launches = 0;
  const bool backward = launches++ * 0x9E3779B9u >> 31;
  for (unsigned long long i = 0, count = 1ull * x * y; i < count; ++i) {
    const unsigned long long block = backward ? count - 1 - i : i;
    blockIdx = {unsigned(block % x), unsigned(block / x)};
    fibers::run_block(threads);
  }
}

inline void __syncwarp() { fibers::wait(fibers::AT_WARP_BARRIER); }
inline void __syncthreads() { fibers::wait(fibers::AT_BLOCK_BARRIER); }
inline int __syncthreads_or(int vote) {
  fibers::votes |= vote != 0;
  __syncthreads();
  return fibers::verdict;
}
inline const unsigned* values_of_lanes(unsigned value) {
  unsigned* values = fibers::lane_values[fibers::turn];
  values[threadIdx.x % 32] = value;
  __syncwarp();
  return values;
}
inline unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) {
  return values_of_lanes(value)[lane];
}
inline unsigned __shfl_up_sync(unsigned, unsigned value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return values_of_lanes(value)[lane < distance ? lane : lane - distance];
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* votes = values_of_lanes(vote);
  unsigned lanes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

template <typename T> T __ldg(const T* at) { return *at; }
template <typename T> T __ldca(const T* at) { return *at; }
template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
template <typename T> T atomicAdd(T* at, T value) { return (*at += value) - value; }
template <typename T> void atomicOr(T* at, T value) { *at |= value; }
template <typename T> void atomicMax(T* at, T value) { *at = max(*at, value); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __brev(unsigned x) {
  x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
  x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
  return __builtin_bswap32((x & 0x0F0F0F0F) << 4 | (x >> 4 & 0x0F0F0F0F));
}
inline unsigned long long joined(unsigned low, unsigned high) { return low | 1ull * high << 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned count) {
  return joined(low, high) << count % 32 >> 32;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned count) {
  return joined(low, high) << min(count, 32u) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned count) {
  return joined(low, high) >> count % 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned count) {
  return joined(low, high) >> min(count, 32u);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= (joined(low, high) >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  }
  return result;
}
