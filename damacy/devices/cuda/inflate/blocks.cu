// Decodes deflate blocks (RFC 1951, 3.2.3), one after another, each with all threads.

// A stream, from row `number` of its call's columns.
struct Job {
  Source source;
  u8* target;
  u32 capacity;
  bool is_too_large;

  __device__ __forceinline__ Job(u32 number, const u8* const* sources, const u64* source_bytes,
                                 u8* const* targets, const u64* target_bytes)
      : source{sources[number], (u32)source_bytes[number]},
        target(in_global(targets[number])),
        capacity(target_bytes[number]),
        is_too_large(max(source_bytes[number], target_bytes[number]) >= MAX_STREAM_BYTES) {}

  // Where matches are long, few spans fill a tile, and its threads wait while they are marked.
  __device__ __forceinline__ u32 span_bits() const {
    return capacity / 16 > source.nbytes ? SHORT_SPAN_BITS : SPAN_BITS;
  }
};

struct BlockMemory {
  BlockCodes codes;
  u32 staged[MAX_ROUND_WORDS > HEADER_WORDS ? MAX_ROUND_WORDS : HEADER_WORDS];
  union {
    HeaderMemory header;
    SpanMemory spans;
    Tile tile;
  };
};

// All threads hold the same values, and take the same way through every method.
template <typename Output>
struct BlockDecoder {
  Source source;
  u32 span_bits;
  BlockMemory& memory;
  Output output;
  u64 position;
  bool was_final = false;
  u32 usual_bits = 0;  // those of the block before, since a writer's blocks tend to be alike

  // Returns a Status. A block takes at least three bits of the source, so any loop over them ends.
  __device__ __forceinline__ int decode_block() {
    __syncthreads();
    const u32 first = source.stage<HEADER_WORDS>(position, memory.staged);
    BitReader bits(memory.staged, first);
    was_final = bits.take(1);
    const u32 type = bits.take(2);
    if (type == BlockType::STORED) return copy_stored((position + 3 + 7) / 8);
    const bool has_codes =
        type <= BlockType::DYNAMIC && read_codes(type, bits, memory.header, memory.codes);
    position += bits.position - first;
    if (position >= source.bits()) return Status::TRUNCATED;
    return has_codes ? decode_symbols() : Status::BLOCK;
  }

 private:
  __device__ __forceinline__ int copy_stored(u32 at) {
    constexpr u32 ROWS = 16;
    const u32 sizes = source.little_endian(at, 4), count = sizes & 0xFFFF;
    position = 8ull * (at + 4 + count);
    if (position > source.bits()) return Status::TRUNCATED;
    if ((count ^ sizes >> 16) != 0xFFFF) return Status::BLOCK;
    if (count > output.capacity - output.written) return Status::TARGET_TOO_SMALL;
    const u8* stored = source.bytes + at + 4;
#pragma unroll 1
    for (u32 i = output.first_kept(count) + threadIdx.x; i < count; i += ROWS * THREADS) {
      u32 bytes[ROWS];  // all loads first, so that they overlap
#pragma unroll
      for (u32 row = 0; row < ROWS; ++row) {
        bytes[row] = __ldg(stored + min(i + row * THREADS, count - 1));
      }
#pragma unroll
      for (u32 row = 0; row < ROWS; ++row) {
        if (i + row * THREADS < count) output.store(i + row * THREADS, LITERAL | bytes[row]);
      }
    }
    output.written += count;
    return Status::OK;
  }

  // Threads past the block's end would work in vain, so a round stops near where that is expected.
  __device__ __forceinline__ u32 threads_of_round(u64 bits_read) const {
    const u64 expected = usual_bits + usual_bits / 16;
    u64 bits = min(source.bits() - position, (u64)THREADS * span_bits);
    if (bits_read < expected) bits = min(bits, expected - bits_read + 16 * span_bits);
    return min((u32)bits / span_bits + 1, THREADS);
  }

  __device__ __forceinline__ int decode_symbols() {
    const u64 block_start = position;
    for (;;) {
      const u32 threads = threads_of_round(position - block_start);
      __syncthreads();
      const u32 first =
          source.stage<MAX_ROUND_WORDS>(position, memory.staged, round_words(threads * span_bits));
      const Round round =
          find_spans(memory.codes, memory.staged, first, span_bits, threads, memory.spans);
      position += round.end.position() - first;
      if (position > source.bits()) return Status::TRUNCATED;
      if (round.end.stop() == Entry::INVALID) return Status::SYMBOL;
      if (round.sums.all > output.capacity - output.written) return Status::TARGET_TOO_SMALL;
      const Marker marker = {{memory.codes, {memory.staged, round.start}}};
      if (!write_round(round, marker, memory.tile, output)) return Status::DISTANCE;
      if (round.end.stop()) break;
    }
    usual_bits = min(position - block_start, (u64)1 << 30);
    return Status::OK;
  }
};
