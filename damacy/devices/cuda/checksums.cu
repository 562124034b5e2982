// The checksum that zstd keeps of decoded bytes. nvCOMP does not verify it.
// One thread takes a stream; that is still several times faster than decoding it.

template <typename Word>
__device__ __forceinline__ Word word_at(const u8* at) {
  if ((u64)at % sizeof(Word) == 0) return *(const Word*)at;
  Word word = 0;
  for (u32 i = 0; i < sizeof(Word); ++i) word |= (Word)at[i] << 8 * i;
  return word;
}

namespace xxh {
constexpr u64 P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
              P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

__device__ __forceinline__ u64 rotated(u64 x, int bits) { return x << bits | x >> (64 - bits); }
__device__ __forceinline__ u64 mixed(u64 lane, u64 word) { return rotated(lane + word * P2, 31) * P1; }

// Each of four lanes takes one word of every stripe.
constexpr u32 STRIPE_BYTES = 32;
__device__ __forceinline__ u64 first_value(u32 lane) {
  return lane == 0 ? P1 + P2 : lane == 1 ? P2 : lane == 2 ? 0 : 0 - P1;
}

// The hash of all the bytes, given the lanes after their last whole stripe.
__device__ u64 finish(const u64 (&lanes)[4], const u8* bytes, u32 nbytes) {
  const u8 *end = bytes + nbytes, *at = end - nbytes % STRIPE_BYTES;
  u64 h = P5;
  if (nbytes >= STRIPE_BYTES) {
    h = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) + rotated(lanes[3], 18);
    for (int i = 0; i < 4; ++i) h = (h ^ mixed(0, lanes[i])) * P1 + P4;
  }
  h += nbytes;
  for (; at + 8 <= end; at += 8) h = rotated(h ^ mixed(0, word_at<u64>(at)), 27) * P1 + P4;
  for (; at + 4 <= end; at += 4) h = rotated(h ^ word_at<u32>(at) * P1, 23) * P2 + P3;
  for (; at < end; ++at) h = rotated(h ^ *at * P5, 11) * P1;
  h = (h ^ h >> 33) * P2;
  h = (h ^ h >> 29) * P3;
  return h ^ h >> 32;
}

__device__ u64 hash(const u8* bytes, u32 nbytes) {
  u64 lanes[4] = {first_value(0), first_value(1), first_value(2), first_value(3)};
#pragma unroll 4
  for (const u8* at = bytes; at + STRIPE_BYTES <= bytes + nbytes; at += STRIPE_BYTES) {
    for (int i = 0; i < 4; ++i) lanes[i] = mixed(lanes[i], word_at<u64>(at + 8 * i));
  }
  return finish(lanes, bytes, nbytes);
}
}  // namespace xxh
