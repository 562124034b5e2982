// The Huffman_Tree_Description and its decoding table (RFC 8878, 4.2.1). One lane builds a table.

constexpr u32 MAX_CODE_BITS = 11, MAX_WEIGHTS = 255, WEIGHTS_MAX_LOG = 6, DIRECT_WEIGHTS = 128;

// Indexed by the next Max_Number_of_Bits bits. An entry is literal << 8 | Number_of_Bits.
union HuffmanTable {
  u16 entries[1 << MAX_CODE_BITS];
  uint4 quads[(1 << MAX_CODE_BITS) / 8];
};

struct TreeWorkspace {
  Distribution distribution;
  u32 cells[1 << WEIGHTS_MAX_LOG];
  u32 starts[16];  // in the table, of each weight's entries
  u8 weights[MAX_WEIGHTS + 1];
};

__device__ __forceinline__ u32 tree_end(const u8* source, u32 at) {
  const u32 header = __ldg(source + at);
  return at + 1 + (header < DIRECT_WEIGHTS ? header : divide_up(header - 127, 2));
}

// Returns how many there are, or 0 if they are invalid.
__device__ __forceinline__ u32 read_compressed_weights(const u8* source, u32 at, u32 end,
                                                       TreeWorkspace& work) {
  at = read_distribution(source, at, end, MAX_CODE_BITS + 1, WEIGHTS_MAX_LOG, work.distribution);
  if (!at || at == end || !__ldg(source + end - 1)) return 0;
  build_table(work.distribution, work.cells, [](u32 weight) { return weight << SYMBOL_SHIFT; });
  int position = 8 * (end - 1 - at) + highest_bit(__ldg(source + end - 1));
  const auto take = [&](u32 count) {
    position -= (int)count;
    return bits_at(source + at, end - at, position, count);
  };
  u32 state = take(work.distribution.accuracy_log), other = take(work.distribution.accuracy_log);
  if (position < 0) return 0;
#pragma unroll 1
  for (u32 count = 0; count < MAX_WEIGHTS;) {
    const u32 cell = work.cells[state], bits = cell >> STATE_BITS_SHIFT & 31;
    work.weights[count++] = cell >> SYMBOL_SHIFT & SYMBOL_MASK;
    if (position < 0) return count;
    state = other;
    other = cell >> BASELINE_SHIFT << bits | take(bits);
  }
  return 0;
}

__device__ __forceinline__ u32 read_weights(const u8* source, u32 at, TreeWorkspace& work) {
  const u32 header = __ldg(source + at);
  if (header < DIRECT_WEIGHTS) {
    return read_compressed_weights(source, at + 1, at + 1 + header, work);
  }
  const u32 count = header - 127;
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) {
    work.weights[i] = __ldg(source + at + 1 + i / 2) >> (i % 2 ? 0 : 4) & 15;
  }
  return count;
}

// The description must lie in the source. Returns Max_Number_of_Bits, or 0 if it is invalid.
__device__ __forceinline__ u32 read_tree(const u8* source, u32 at, TreeWorkspace& work,
                                         HuffmanTable& table) {
  const u32 count = read_weights(source, at, work);
  for (u32& start : work.starts) start = 0;
  u32 total = 0;
#pragma unroll 1
  for (u32 literal = 0; literal < count; ++literal) {
    const u32 weight = work.weights[literal], span = 1 << weight >> 1;
    work.starts[weight] += span;
    total += span;
  }
  if (total == 0 || total >= 1 << MAX_CODE_BITS) return 0;
  const u32 depth = highest_bit(total) + 1, rest = (1 << depth) - total;
  if (rest & (rest - 1)) return 0;
  work.weights[count] = highest_bit(rest) + 1;
  work.starts[work.weights[count]] += rest;
  if (!work.starts[1]) return 0;

#pragma unroll 1
  for (u32 weight = 1, start = 0; weight <= depth; ++weight) {
    const u32 spans = work.starts[weight];
    work.starts[weight] = start;
    start += spans;
  }
#pragma unroll 1
  for (u32 literal = 0; literal <= count; ++literal) {
    const u32 weight = work.weights[literal], span = 1 << weight >> 1;
    const u32 start = work.starts[weight], entry = literal << 8 | (depth + 1 - weight);
    work.starts[weight] = start + span;
    // The code is complete, so `start` is a multiple of `span`.
    const u32 pair = entry * 0x10001;
#pragma unroll 1
    for (u32 i = 0; i < span / 8; ++i) table.quads[start / 8 + i] = {pair, pair, pair, pair};
    for (u32 i = 0; i < 4; ++i) {
      if (i < span % 8) table.entries[start + i] = entry;
    }
  }
  return depth;
}
