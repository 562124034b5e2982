// Reading bits (RFC 8878, 4.1). Whatever lies outside the source reads as zero and is not touched,
// so a stage may run past the end of its data, and has to check its position only once.

__device__ __forceinline__ u64 little_endian(const u8* at, u32 nbytes) {
  u64 value = 0;
#pragma unroll 1
  for (u32 i = 0; i < nbytes; ++i) value |= (u64)__ldg(at + i) << 8 * i;
  return value;
}

// The `count` (at most 16) bits from `position` up. For descriptions, which are short.
__device__ __forceinline__ u32 bits_at(const u8* bytes, u32 nbytes, int position, u32 count) {
  u32 value = 0;
  for (int i = 0; i < 3; ++i) {
    const u32 index = (position >> 3) + i;
    if (index < nbytes) value |= __ldg(bytes + index) << 8 * i;
  }
  return value >> (position & 7) & ((1 << count) - 1);
}

// The next 96 bits of a stream that is read backward, from the top of `high` down.
struct Window {
  u32 high, middle, low;

  // Only the low five bits of a count matter.
  __device__ __forceinline__ u32 take(u32 count) {
    const u32 value = __funnelshift_l(high, 0, count);
    high = __funnelshift_l(middle, high, count);
    middle = __funnelshift_l(low, middle, count);
    low = __funnelshift_l(0, low, count);
    return value;
  }
};

constexpr int LINE_BYTES = 64, LINE_QUADS = LINE_BYTES / 16;

// A backward bitstream. Offsets (in bytes) and positions (in bits) count from an aligned origin.
struct Bitstream {
  u64 origin;
  int source_start, source_end;
  int bottom, top;  // positions; top < bottom if the final-bit flag is missing

  __device__ __forceinline__ Bitstream(const Job& job, u32 at, u32 end) {
    const int skew = ((u64)job.source + at) % LINE_BYTES;
    origin = (u64)job.source + at - skew;
    source_start = skew - (int)at;
    source_end = source_start + (int)job.source_bytes;
    bottom = 8 * skew;
    const u32 last = at < end ? __ldg(job.source + end - 1) : 0;
    top = last ? bottom + 8 * (int)(end - 1 - at) + (int)highest_bit(last) : -1;
  }

  __device__ __forceinline__ bool holds(int offset, int nbytes) const {
    return offset >= source_start && offset + nbytes <= source_end;
  }

  template <typename T>
  __device__ __forceinline__ T load(int offset) const {
    return __ldg((const T*)(origin + (i64)offset));
  }

  __device__ __forceinline__ u32 word_at_edge(int offset) const {
    u32 word = 0;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      if (holds(offset + i, 1)) word |= (u32)load<u8>(offset + i) << 8 * i;
    }
    return word;
  }

  // Only 64 bits of it are filled.
  __device__ __forceinline__ Window short_window(int position) const {
    const int offset = 4 * (position >> 5) - 8;
    u32 words[3];
    if (holds(offset, 12)) {
      for (int i = 0; i < 3; ++i) words[i] = load<u32>(offset + 4 * i);
    } else {
      for (int i = 0; i < 3; ++i) words[i] = word_at_edge(offset + 4 * i);
    }
    return {__funnelshift_r(words[1], words[2], position),
            __funnelshift_r(words[0], words[1], position), 0};
  }
};

constexpr int RING_BYTES = 4 * LINE_BYTES, RING_WORDS = RING_BYTES / 4;
constexpr int BITS_PER_REFILL = 8 * (RING_BYTES - LINE_BYTES) - 128;  // before the last window

// In shared memory. Its last words are repeated ahead of it, so that no window wraps.
union Ring {
  u32 words[RING_WORDS + 4];
  uint4 quads[RING_WORDS / 4 + 1];
};

// One lane's fast reader. The next line waits in registers, so the serial loops never wait for
// global memory and have no branch between refills.
struct Reader {
  const Bitstream& stream;
  Ring& ring;
  int position, lowest;  // `lowest` is the offset of the lowest line in the ring
  uint4 next[LINE_QUADS] = {};

  __device__ __forceinline__ Reader(const Bitstream& stream, Ring& ring)
      : stream(stream), ring(ring), position(stream.top) {
    lowest = (position >> 3 & -LINE_BYTES) + LINE_BYTES;
    fetch();
  }

  __device__ __forceinline__ void fetch() {
    const int offset = lowest - LINE_BYTES;
    if (stream.holds(offset, LINE_BYTES)) {
      // Not `load`, which would work out a 64-bit address for each quad.
      const uint4* line = (const uint4*)(stream.origin + (i64)offset);
      for (int i = 0; i < LINE_QUADS; ++i) next[i] = __ldg(line + i);
      return;
    }
    // Each word enters at the end, since registers cannot be indexed.
#pragma unroll 1
    for (int at = 0; at < LINE_BYTES; at += 4) {
      const u32 word = stream.word_at_edge(offset + at);
      for (int i = 0; i < LINE_QUADS; ++i) {
        next[i] = {next[i].y, next[i].z, next[i].w, i + 1 < LINE_QUADS ? next[i + 1].x : word};
      }
    }
  }

  __device__ __forceinline__ void refill() {
#pragma unroll 1
    while ((position >> 3) - lowest < RING_BYTES - LINE_BYTES) {
      lowest -= LINE_BYTES;
      const int place = lowest & (RING_BYTES - 1);
      for (int i = 0; i < LINE_QUADS; ++i) ring.quads[1 + place / 16 + i] = next[i];
      if (place + LINE_BYTES == RING_BYTES) ring.quads[0] = next[LINE_QUADS - 1];
      fetch();
    }
  }

  __device__ __forceinline__ Window window() const {
    // In bytes, since an index of words makes the serial loops two instructions longer.
    const u32 place = (u32)(position & (8 * RING_BYTES - 32)) / 8;
    const u32* words = (const u32*)((const u8*)(ring.words + 1) + place);
    return {__funnelshift_r(words[2], words[3], position),
            __funnelshift_r(words[1], words[2], position),
            __funnelshift_r(words[0], words[1], position)};
  }
};
