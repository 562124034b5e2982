// CRC-32 (RFC 1952, 8) and Adler-32 (RFC 1950, 9), by all threads.
//
// Both are linear: the state after some bytes is the state before, moved past as many zeros, plus
// the state that those bytes give from zero. So threads, and pieces, each take a share.

// Polynomials have x^0 in their top bit.
constexpr u32 CRC_POLYNOMIAL = 0xEDB88320, X_TO_THE_0 = 1u << 31;

__device__ constexpr u32 crc_product(u32 left, u32 right) {
  u32 product = 0;
  for (; left; left <<= 1) {
    if (left & X_TO_THE_0) product ^= right;
    right = right >> 1 ^ (right & 1 ? CRC_POLYNOMIAL : 0);
  }
  return product;
}

__device__ constexpr u32 crc_after_byte(u32 state, u32 byte) {
  return crc_product(X_TO_THE_0 >> 8, state ^ byte);
}

struct CrcTables {
  u32 bytes[32];         // the factors that move a state past 1, 2, 4, ... zero bytes
  u32 words[THREADS];    // and past 1, 2, 3, ... zero words
  u32 strides[4][256];   // each byte of a state, moved past a zero word for each thread

  __device__ constexpr CrcTables() : bytes{X_TO_THE_0 >> 8}, words(), strides() {
    for (u32 i = 1; i < 32; ++i) bytes[i] = crc_product(bytes[i - 1], bytes[i - 1]);
    words[0] = bytes[2];
    for (u32 i = 1; i < THREADS; ++i) words[i] = crc_product(words[i - 1], bytes[2]);
    for (u32 bit = 0; bit < 32; ++bit) {
      const u32 moved = crc_product(1u << bit, words[THREADS - 1]), half = 1 << bit % 8;
      for (u32 i = 0; i < half; ++i) strides[bit / 8][half + i] = strides[bit / 8][i] ^ moved;
    }
  }
};
__device__ constexpr CrcTables CRC_TABLES;

struct ChecksumMemory {
  u32 strides[4][256];
  u32 of_warps[WARPS];
};

struct Checksum {
  static constexpr u32 MODULUS = 65521;
  bool is_crc;
  ChecksumMemory& memory;

  __device__ __forceinline__ u32 first_state() const { return is_crc ? ~0u : 1; }

  // As a trailer holds it, if that is read in little-endian order.
  __device__ __forceinline__ u32 stored(u32 state) const {
    return is_crc ? ~state : __byte_perm(state, 0, 0x0123);
  }

  __device__ __forceinline__ u32 plus(u32 left, u32 right) const {
    if (is_crc) return left ^ right;
    return adler((left & 0xFFFF) + (right & 0xFFFF), (left >> 16) + (right >> 16));
  }

  __device__ __forceinline__ u32 moved(u32 state, u32 zeros) const {
    if (!is_crc) return adler(state & 0xFFFF, (state >> 16) + zeros % MODULUS * (state & 0xFFFF));
    for (; zeros; zeros &= zeros - 1) {
      state = crc_product(state, CRC_TABLES.bytes[__ffs(zeros) - 1]);
    }
    return state;
  }

  // The sum of all threads' states.
  __device__ __forceinline__ u32 total(u32 state) const {
    for (u32 distance = 1; distance < 32; distance *= 2) {
      state = plus(state, __shfl_sync(ALL_LANES, state, lane() ^ distance));
    }
    __syncthreads();
    if (lane() == 0) memory.of_warps[warp()] = state;
    __syncthreads();
    state = 0;
    for (const u32 each : memory.of_warps) state = plus(state, each);
    return state;
  }

  // The state that these bytes give from zero.
  __device__ __forceinline__ u32 of(const u8* bytes, u32 nbytes) const {
    const u32 head = min((u32)(0 - (u64)bytes) % 4, nbytes), words = (nbytes - head) / 4;
    const u32* aligned = (const u32*)(bytes + head);
    __syncthreads();
    u32 state = total(is_crc ? crc_share(aligned, words) : adler_share(aligned, words));
    state = plus(state, moved(after(0, bytes, head), 4 * words));
    return after(state, bytes + head + 4 * words, (nbytes - head) % 4);
  }

 private:
  // The sum of each byte times that of `weights`. The NVRTC of CUDA 12.0 lacks `__dp4a`.
  __device__ __forceinline__ static u32 weigh_bytes(u32 word, u32 weights) {
    u32 sum = 0;
#ifdef __CUDA_ARCH__
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(weights));
#else
    for (int bit = 0; bit < 32; bit += 8) sum += (word >> bit & 0xFF) * (weights >> bit & 0xFF);
#endif
    return sum;
  }

  __device__ __forceinline__ static u32 adler(u32 low, u32 high) {
    return high % MODULUS << 16 | low % MODULUS;
  }

  __device__ __forceinline__ u32 after(u32 state, const u8* bytes, u32 nbytes) const {
#pragma unroll 1
    for (u32 i = 0; i < nbytes; ++i) {
      state = is_crc ? crc_after_byte(state, bytes[i]) : moved(plus(state, bytes[i]), 1);
    }
    return state;
  }

  // Thread t takes every THREADS-th word, the last of which has t words after it.
  __device__ __forceinline__ u32 crc_share(const u32* words, u32 count) const {
    auto& strides = memory.strides;
    for (u32 i = threadIdx.x; i < 4 * 256; i += THREADS) {
      strides[i / 256][i % 256] = CRC_TABLES.strides[i / 256][i % 256];
    }
    __syncthreads();
    u32 state = 0;
#pragma unroll 8
    for (u32 i = (count - 1 - threadIdx.x) % THREADS; i < count; i += THREADS) {
      state = strides[0][state & 255] ^ strides[1][state >> 8 & 255] ^
              strides[2][state >> 16 & 255] ^ strides[3][state >> 24] ^ words[i];
    }
    return crc_product(state, CRC_TABLES.words[threadIdx.x]);
  }

  // A byte counts once in the low sum, and in the high one for each byte from itself to the end.
  __device__ __forceinline__ static u32 adler_share(const u32* words, u32 count) {
    u64 low = 0, high = 0;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
      const u32 sum = weigh_bytes(words[i], 0x01010101);
      low += sum;
      high += (u64)sum * (4 * (count - 1 - i)) + weigh_bytes(words[i], 0x01020304);
    }
    return adler(low % MODULUS, high % MODULUS);
  }
};
static_assert((THREADS & (THREADS - 1)) == 0);
