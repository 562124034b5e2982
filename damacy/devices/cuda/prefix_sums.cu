// Running sums over the threads of a block: within each warp, and after a barrier across them.

constexpr u32 WARPS = THREADS / 32, ALL_LANES = ~0u;

__device__ __forceinline__ u32 warp_prefix_sum(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 below = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += below;
  }
  return value;
}

// Adds the sums of the warps before this one to `prefix`, and returns the sum of all.
__device__ __forceinline__ u32 add_earlier_warps(const u32 (&sums)[WARPS], u32& prefix) {
  const u32 lane = threadIdx.x % 32, sum = lane < WARPS ? sums[lane] : 0;
  u32 earlier = lane < threadIdx.x / 32 ? sum : 0, total = sum;
#if __CUDA_ARCH__ >= 800
  earlier = __reduce_add_sync(ALL_LANES, earlier);
  total = __reduce_add_sync(ALL_LANES, total);
#else
  for (u32 warp = earlier = total = 0; warp < WARPS; total += sums[warp++]) {
    if (warp == threadIdx.x / 32) earlier = total;
  }
#endif
  prefix += earlier;
  return total;
}
