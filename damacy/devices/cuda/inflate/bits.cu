// Reading bits (RFC 1951, 3.1.1), which a `position` counts. Whatever lies outside the source reads
// as zero and is not touched, so a step may run past the end, and check its position only once.

struct Source {
  const u8* bytes;
  u32 nbytes;

  __device__ __forceinline__ u64 bits() const { return 8ull * nbytes; }
  __device__ __forceinline__ u32 byte(u32 at) const { return at < nbytes ? __ldg(bytes + at) : 0; }

  __device__ __forceinline__ u32 little_endian(u32 at, u32 count) const {
    u32 value = 0;
#pragma unroll
    for (u32 i = 0; i < count; ++i) value |= byte(at + i) << 8 * i;
    return value;
  }

  // All threads copy `count` words, at most MOST, to shared memory: from the aligned word that
  // holds `position`. Returns the position within that word.
  template <u32 MOST>
  __device__ __forceinline__ u32 stage(u64 position, u32* staged, u32 count = MOST) const {
    constexpr u32 ROWS = (MOST + THREADS - 1) / THREADS;
    const u32 skew = ((u64)bytes + position / 8) % 4, first = position / 8 - skew;
    const auto is_whole = [&](u32 at) { return at < nbytes && at + 4 <= nbytes; };
    u32 words[ROWS];  // all loads first, so that they overlap
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      const u32 word = row * THREADS + threadIdx.x, at = first + 4 * word;
      words[row] = word < count && is_whole(at) ? __ldg((const u32*)(bytes + at)) : 0;
    }
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      const u32 word = row * THREADS + threadIdx.x;
      if (word < count) staged[word] = words[row];
    }
    // The first word and the last may lie partly outside the source.
    const u32 edges[] = {0, (nbytes - first) / 4};
#pragma unroll
    for (const u32 word : edges) {
      const u32 at = first + 4 * word;
      if (word % THREADS == threadIdx.x && word < count && !is_whole(at)) {
        staged[word] = little_endian(at, 4);
      }
    }
    __syncthreads();
    return 8 * skew + position % 8;
  }
};

// One thread's place in staged words. It keeps a word in hand, so that it never waits for one.
struct BitReader {
  static constexpr u32 WORDS_AHEAD = 3;  // that it loads, from that of its position on
  const u32* staged;
  u32 position, low, high, next;

  __device__ __forceinline__ BitReader(const u32* staged, u32 position)
      : staged(staged), position(position) {
    const u32* words = staged + position / 32;
    low = words[0], high = words[1], next = words[2];
  }

  __device__ __forceinline__ u32 peek() const { return __funnelshift_r(low, high, position); }

  // At most 32 bits.
  __device__ __forceinline__ void skip(u32 count) {
    const u32 before = position;
    position += count;
    if ((position ^ before) & 32) low = high, high = next;
    next = staged[position / 32 + 2];
  }

  __device__ __forceinline__ u32 take(u32 count) {
    const u32 value = low_bits(peek(), count);
    skip(count);
    return value;
  }
};
