// Looks for the start of a block, at any bit. A false find costs time, and nothing else.

constexpr u32 SEARCH_WORDS = 4 * THREADS;  // that are staged at once, with room for a header after

struct SearchMemory {
  u32 staged[SEARCH_WORDS + HEADER_WORDS];
  u32 firsts[WARPS];
};

// The part of a code's room that a symbol takes.
__device__ __forceinline__ u32 room_of(u32 bits, u32 longest) {
  return bits ? 1 << (longest - bits) : 0;
}

// Whether the runs of lengths give complete codes. `header_lengths` has three bits for each symbol.
__device__ __noinline__ bool has_sound_lengths(BitReader bits, SymbolCounts counts,
                                               u64 header_lengths) {
  u8 table[1 << HEADER_CODE_BITS];  // by the padded code: its symbol, above its length
  u32 filled = 0;
#pragma unroll 1
  for (u32 length = 1; length <= HEADER_CODE_BITS; ++length) {
#pragma unroll 1
    for (u32 symbol = 0; symbol < HEADER_SYMBOLS; ++symbol) {
      if ((header_lengths >> 3 * symbol) % 8 != length) continue;
#pragma unroll 1
      for (u32 i = room_of(length, HEADER_CODE_BITS); i; --i) {
        table[filled++] = symbol << 3 | length;
      }
    }
  }
  const u32 count = counts.literals + counts.distances;
  u32 done = 0, length = 0, literal_room = 0, distance_room = 0;
  while (done < count && max(literal_room, distance_room) <= SortedCode::FULL) {
    const u32 window = bits.peek(), found = table[__brev(window) >> (32 - HEADER_CODE_BITS)];
    const Entry entry = run_of_lengths(found >> 3).with_code(found % 8);
    bits.skip(entry.all_bits());
    const u32 run = entry.value(window), times = run % 256;
    if (run >> 8 != REPEAT_SYMBOL) length = run >> 8;
    const u32 literals = min(times, counts.literals - min(done, counts.literals));
    literal_room += literals * room_of(length, MAX_CODE_BITS);
    distance_room += (times - literals) * room_of(length, MAX_CODE_BITS);
    done += times;
  }
  const bool has_distances = distance_room == SortedCode::FULL;
  const bool has_one_at_most = distance_room == SortedCode::FULL / 2 || !distance_room;
  return done == count && literal_room == SortedCode::FULL && (has_distances || has_one_at_most);
}

// `bits` stand after the block's type.
__device__ __forceinline__ bool is_dynamic_header(BitReader bits) {
  const SymbolCounts counts = SymbolCounts::read(bits);
  const u32 count = 3 * counts.header, low = bits.take(min(count, 30u));
  const u64 listed = (u64)bits.take(count - min(count, 30u)) << 30 | low;
  u32 room = 0;  // as `room_of` gives it, in fewer steps
#pragma unroll
  for (u32 i = 0; i < HEADER_SYMBOLS; ++i) room += (128 >> (listed >> 3 * i) % 8) % 128;
  if (room != 1 << HEADER_CODE_BITS || !counts.are_valid()) return false;
  u64 lengths = 0;
#pragma unroll 1
  for (u32 i = 0; i < HEADER_SYMBOLS; ++i) lengths |= (listed >> 3 * i) % 8 << 3 * HEADER_ORDER[i];
  return has_sound_lengths(bits, counts, lengths);
}

// The first bit of this word at which a block that is not the last may start, or NOBODY.
// A stored block shows only where it follows another: as a zero byte, a size and its complement.
__device__ __forceinline__ u32 search_word(const u32* staged, u32 word) {
  const auto from = [&](u32 bit) { return __funnelshift_rc(staged[word], staged[word + 1], bit); };
  for (u32 bit = 0; bit < 32; bit += 8) {
    const u32 sizes = from(bit + 8), size = sizes & 0xFFFF;
    if (from(bit) % 256 == 0 && size && (size ^ sizes >> 16) == 0xFFFF) return 32 * word + bit;
  }
  for (u32 starts = ~from(0) & ~from(1) & from(2); starts; starts &= starts - 1) {
    const u32 position = 32 * word + __ffs(starts) - 1;
    if (is_dynamic_header({staged, position + 3})) return position;
  }
  return NOBODY;
}

// All threads search the aligned words from that of byte `start` to that of `stop`. 0 if in vain.
__device__ __forceinline__ u64 search_block(const Source& source, u32 start, u32 stop,
                                            SearchMemory& memory) {
  for (u32 at = start; at < stop; at += 4 * SEARCH_WORDS) {
    const u32 first = source.stage<SEARCH_WORDS + HEADER_WORDS>(8ull * at, memory.staged);
    const u32 words = min((stop - at) / 4, SEARCH_WORDS);
    for (u32 row = 0; row < words; row += THREADS) {
      const u32 word = row + threadIdx.x;
      const u32 own = word < words ? search_word(memory.staged, word) : NOBODY;
      if (!__syncthreads_or(own != NOBODY)) continue;
      return 8ull * at - first + first_of_threads(own, memory.firsts);
    }
    __syncthreads();
  }
  return 0;
}
