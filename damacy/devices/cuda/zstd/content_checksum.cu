// A frame's Content_Checksum, by one thread block. XXH64 is a chain of one multiplication for each
// stripe, which four threads follow; all load the next stripes meanwhile.

constexpr u32 WORDS_PER_THREAD = 4, STAGED_WORDS = WORDS_PER_THREAD * THREADS;

struct ChecksumMemory {
  u64 products[STAGED_WORDS];  // each word times P2
  u64 lanes[4];
};

// For all threads, which get the same answer.
__device__ __noinline__ bool checksum_differs(const u8* bytes, u32 nbytes, const u8* expected,
                                              ChecksumMemory& memory) {
  const u32 count = nbytes / xxh::STRIPE_BYTES * 4;
  u64 lane = xxh::first_value(threadIdx.x);
  for (u32 first = 0, staged = 0; first < count || staged; first += STAGED_WORDS) {
    __syncthreads();
    u64 words[WORDS_PER_THREAD];
#pragma unroll
    for (u32 i = 0; i < WORDS_PER_THREAD; ++i) {
      const u32 index = first + i * THREADS + threadIdx.x;
      words[i] = index < count ? word_at<u64>(bytes + 8 * index) : 0;
    }
    if (threadIdx.x < 4) {
#pragma unroll 8
      for (u32 i = threadIdx.x; i < staged; i += 4) {
        lane = xxh::rotated(lane + memory.products[i], 31) * xxh::P1;
      }
    }
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < WORDS_PER_THREAD; ++i) {
      memory.products[i * THREADS + threadIdx.x] = words[i] * xxh::P2;
    }
    staged = first < count ? min(count - first, STAGED_WORDS) : 0;
  }
  if (threadIdx.x < 4) memory.lanes[threadIdx.x] = lane;
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && (u32)xxh::finish(memory.lanes, bytes, nbytes) !=
                                                  little_endian(expected, 4));
}
