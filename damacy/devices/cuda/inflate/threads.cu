// What the threads of a block work out together. All of them must make each call.

constexpr u32 ALL_LANES = ~0u, WARPS = THREADS / 32, NOBODY = ~0u;

__device__ __forceinline__ u32 lane() { return threadIdx.x % 32; }
__device__ __forceinline__ u32 warp() { return threadIdx.x / 32; }
__device__ __forceinline__ u32 low_bits(u32 value, u32 count) { return value & ~(~0u << count); }

// Of this lane's value and those before it.
__device__ __forceinline__ u32 sum_of_lanes(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 below = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane() >= distance) value += below;
  }
  return value;
}

// The next two leave a word of each warp in `shared`, and need a barrier before it is used again.

struct Sums {
  u32 before, all;
};

__device__ __forceinline__ Sums sum_of_threads(u32 value, u32 (&shared)[WARPS]) {
  const u32 in_warp = sum_of_lanes(value);
  if (lane() == 31) shared[warp()] = in_warp;
  __syncthreads();
  Sums sums = {in_warp - value, 0};
#pragma unroll
  for (u32 other = 0; other < WARPS; ++other) {
    if (other < warp()) sums.before += shared[other];
    sums.all += shared[other];
  }
  return sums;
}

// The first value that is not NOBODY. Such values must rise from thread to thread.
__device__ __forceinline__ u32 first_of_threads(u32 value, u32 (&shared)[WARPS]) {
  const u32 lanes = __ballot_sync(ALL_LANES, value != NOBODY);
  if (lane() == (lanes ? __ffs(lanes) - 1 : 0)) shared[warp()] = value;
  __syncthreads();
#pragma unroll
  for (u32 other = 0; other < WARPS; ++other) value = min(value, shared[other]);
  return value;
}

// A pointer that was read from memory would otherwise be taken to alias shared memory.
__device__ __forceinline__ u8* in_global(u8* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}
