// Vector steps, spelled out because the compiler's own are several times slower than zstd, or leave
// up to 31 voxels of each row to scalar code. Addresses may have any alignment.

#include <stdint.h>
#include <string.h>

#define STEP static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define LANES 8
#define reversed_bytes __builtin_bswap64

#ifdef __x86_64__
#define has_avx2() __builtin_cpu_supports("avx2")
#else
#define has_avx2() 0
#endif

typedef uint8_t Bytes __attribute__((vector_size(16)));
typedef uint64_t Words __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Bytes){__VA_ARGS__})
#endif

// Of eight rows: bit j of a byte in row i becomes bit i of that byte in row j.
STEP void transpose_bits(Words* rows) {
  const uint64_t masks[] = {0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F};
  UNROLLED for (int level = 0; level < 3; level++) {
    const int distance = 1 << level;
    UNROLLED for (int low = 0; low < 8; low++) {
      if (low & distance) continue;
      const Words swapped = (rows[low] >> distance ^ rows[low + distance]) & masks[level];
      rows[low] ^= swapped << distance;
      rows[low + distance] ^= swapped;
    }
  }
}

// Stores the first byte of each row, then the second of each. Their number is a power of two.
STEP void store_interleaved(int64_t target, Bytes* rows, const int count) {
  UNROLLED for (int pass = 0; pass < __builtin_ctz(count); pass++) {
    Bytes zipped[8];
    UNROLLED for (int i = 0; i < count / 2; i++) {
      const Bytes a = rows[i], b = rows[count / 2 + i];
      zipped[2 * i] = SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      zipped[2 * i + 1] = SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    UNROLLED for (int i = 0; i < count; i++) rows[i] = zipped[i];
  }
  UNROLLED for (int i = 0; i < count; i++) memcpy((char*)target + 16 * i, &rows[i], 16);
}

// 16 elements of 2, 4 or 8 bytes, from a row for each of their bytes.
STEP void unshuffle_16_bytes(int64_t target, int64_t first_row, int64_t pitch, const int typesize) {
  Bytes rows[8];
  UNROLLED for (int i = 0; i < typesize; i++) memcpy(&rows[i], (char*)first_row + i * pitch, 16);
  store_interleaved(target, rows, typesize);
}

// 128 bytes, from a row for each of their bits.
STEP void unshuffle_128_bits(int64_t target, int64_t first_row, int64_t pitch) {
  Words rows[8];
  Bytes by_element[8];
  UNROLLED for (int i = 0; i < 8; i++) memcpy(&rows[i], (char*)first_row + i * pitch, 16);
  transpose_bits(rows);
  UNROLLED for (int i = 0; i < 8; i++) by_element[i] = (Bytes)rows[i];
  store_interleaved(target, by_element, 8);
}

// One integer of 1 or 2 bytes. Only one of 2 bytes may be signed.
STEP int32_t small_integer(int64_t address, const int size, const int is_signed) {
  uint16_t bits;
  if (size == 1) return *(uint8_t*)address;
  memcpy(&bits, (void*)address, 2);
  return is_signed ? (int16_t)bits : bits;
}

STEP void cast_one(int64_t target, int64_t source, const int size, const int is_signed) {
  const float value = small_integer(source, size, is_signed);
  memcpy((void*)target, &value, 4);
}

#ifdef __AVX2__
#include <immintrin.h>
STEP void cast_lanes(int64_t target, int64_t source, const int size, const int is_signed) {
  const __m128i* voxels = (__m128i*)source;
  const __m256i wide = size == 1   ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(voxels))
                       : is_signed ? _mm256_cvtepi16_epi32(_mm_loadu_si128(voxels))
                                   : _mm256_cvtepu16_epi32(_mm_loadu_si128(voxels));
  _mm256_storeu_ps((float*)target, _mm256_cvtepi32_ps(wide));
}
#else
STEP void cast_lanes(int64_t target, int64_t source, const int size, const int is_signed) {
  float values[LANES];
  for (int i = 0; i < LANES; i++) values[i] = small_integer(source + size * i, size, is_signed);
  memcpy((void*)target, values, sizeof values);
}
#endif

STEP float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

STEP uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}
