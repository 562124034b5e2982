// Huffman codes (RFC 1951, 3.2.2), and what their symbols mean (3.2.5).

constexpr u32 MAX_CODE_BITS = 15, TABLE_BITS = 10, TABLE_ENTRIES = 1 << TABLE_BITS;
constexpr u32 LITERAL_SYMBOLS = 288, DISTANCE_SYMBOLS = 32, END_SYMBOL = 256;
constexpr u32 USED_LITERAL_SYMBOLS = 286, USED_DISTANCE_SYMBOLS = 30;
constexpr u32 WINDOW_BYTES = 32 << 10;

// The value of a literal or of a distance is a cell of tiles.cu. That of a length is one less.
constexpr u32 LITERAL = 0x4000, MATCH = 0x8000;

// What a code stands for. From the top: its least value (16 bits), flags (6), the bits of the code
// (5), and those of the code and its extra bits together (5).
struct Entry {
  static constexpr u32 ENDS_BLOCK = 1 << 10, INVALID = 1 << 11, STOPS = ENDS_BLOCK | INVALID;
  static constexpr u32 IS_LENGTH = 1 << 12, LONG = 1 << 13;  // LONG: the table is too short for it
  u32 word;

  __device__ __forceinline__ static Entry of(u32 least, u32 extra_bits, u32 flags = 0) {
    return {least << 16 | flags | extra_bits};
  }
  __device__ __forceinline__ Entry with_code(u32 bits) const { return {word + (bits << 5 | bits)}; }
  __device__ __forceinline__ u32 all_bits() const { return word & 31; }

  // `window` holds the bits from the code's first on.
  __device__ __forceinline__ u32 value(u32 window) const {
    const u32 own = window & ~__funnelshift_l(0, ~0u, word);
    return (word >> 16) + __funnelshift_r(own, 0, word >> 5);
  }
};

__device__ __forceinline__ Entry literal_or_length(u32 symbol) {
  if (symbol < END_SYMBOL) return Entry::of(LITERAL | symbol, 0);
  if (symbol == END_SYMBOL) return {Entry::ENDS_BLOCK};
  if (symbol >= USED_LITERAL_SYMBOLS) return {Entry::INVALID};
  if (symbol == USED_LITERAL_SYMBOLS - 1) return Entry::of(257, 0, Entry::IS_LENGTH);
  const u32 rank = symbol - (END_SYMBOL + 1), extra_bits = rank < 4 ? 0 : rank / 4 - 1;
  return Entry::of(2 + (rank < 4 ? rank : (4 + rank % 4) << extra_bits), extra_bits,
                   Entry::IS_LENGTH);
}

__device__ __forceinline__ Entry distance(u32 symbol) {
  if (symbol >= USED_DISTANCE_SYMBOLS) return {Entry::INVALID};
  const u32 extra_bits = symbol < 2 ? 0 : symbol / 2 - 1;
  return Entry::of(MATCH | (symbol < 2 ? symbol : (2 + symbol % 2) << extra_bits), extra_bits);
}

// A code in its canonical order, in which codes rise with their length.
struct SortedCode {
  static constexpr u32 FULL = 1 << MAX_CODE_BITS;
  // By length: the end of its codes when padded to 15 bits, and the step from a code to its entry.
  u32 ends[MAX_CODE_BITS + 1], steps[MAX_CODE_BITS + 1];
  Entry entries[LITERAL_SYMBOLS];

  // The entry of a code that is known to have at least SHORTEST bits.
  template <u32 SHORTEST, u32 LONGEST>
  __device__ __forceinline__ Entry search(u32 window) const {
    const u32 padded = __brev(window) >> (32 - MAX_CODE_BITS);
    u32 bits = SHORTEST;
#pragma unroll
    for (u32 each = SHORTEST; each <= LONGEST; ++each) bits += padded >= ends[each];
    if (bits > LONGEST) return {LONGEST < MAX_CODE_BITS ? Entry::LONG : Entry::INVALID};
    return entries[(padded >> (MAX_CODE_BITS - bits)) + steps[bits]];
  }

  __device__ __forceinline__ bool is_complete() const { return ends[MAX_CODE_BITS] == FULL; }

  // As in zlib, a code may leave room only if it is empty, or a single bit.
  __device__ __forceinline__ bool is_valid() const {
    return is_complete() || (ends[MAX_CODE_BITS] == ends[1] && ends[1] < FULL);
  }
};

// A bit for each symbol that has a code of each length. It must be clear before `sort_code`.
struct SymbolSets {
  static constexpr u32 WORDS = LITERAL_SYMBOLS / 32;
  u32 words[MAX_CODE_BITS + 1][WORDS];
  u32 firsts[MAX_CODE_BITS + 1][WORDS];  // the place of each word's first symbol among the entries
};

// All threads sort a code, given the lengths of its symbols.
template <typename Meaning>
__device__ __forceinline__ void sort_code(const u8* lengths, u32 symbols, Meaning meaning,
                                          SymbolSets& sets, SortedCode& code) {
  for (u32 symbol = threadIdx.x; symbol < symbols; symbol += THREADS) {
    const u32 bits = lengths[symbol];
    if (bits) atomicOr(&sets.words[bits][symbol / 32], 1u << symbol % 32);
  }
  __syncthreads();
  if (warp() == 0) {
    const u32 bits = lane() % (MAX_CODE_BITS + 1);  // the upper lanes only follow
    u32 count = 0;
    for (const u32 word : sets.words[bits]) count += __popc(word);
    const u32 end = sum_of_lanes(count << (MAX_CODE_BITS - bits));
    u32 first = sum_of_lanes(count) - count;
    if (lane() == bits) {
      code.ends[bits] = end;
      code.steps[bits] = first + count - (end >> (MAX_CODE_BITS - bits));
      for (u32 word = 0; word < SymbolSets::WORDS; ++word) {
        sets.firsts[bits][word] = first;
        first += __popc(sets.words[bits][word]);
      }
    }
  }
  __syncthreads();
  for (u32 symbol = threadIdx.x; symbol < symbols; symbol += THREADS) {
    const u32 bits = lengths[symbol];
    if (!bits) continue;
    const u32 earlier = __popc(low_bits(sets.words[bits][symbol / 32], symbol % 32));
    code.entries[sets.firsts[bits][symbol / 32] + earlier] = meaning(symbol).with_code(bits);
  }
  __syncthreads();
}

// All threads fill the table that answers for the first BITS bits of a valid code.
template <u32 BITS>
__device__ __forceinline__ void fill_table(const SortedCode& code, Entry* table) {
  for (u32 window = threadIdx.x; window < 1 << BITS; window += THREADS) {
    table[window] = code.search<1, BITS>(window);
  }
}

// A block's two codes: of literals and lengths, and of distances.
struct BlockCodes {
  Entry tables[2][TABLE_ENTRIES];
  SortedCode sorted[2];
};
static_assert(Entry::IS_LENGTH == sizeof(Entry) * TABLE_ENTRIES);

// Reads one code in each step, so a match takes two, and lanes stay together whatever they meet.
struct SymbolReader {
  const BlockCodes& codes;
  BitReader bits;
  u32 after_length = 0;  // or IS_LENGTH, which is also the offset of the table of distances
  u32 value = 0;

  __device__ __forceinline__ Entry next() {
    const u32 window = bits.peek();
    const u32 offset = after_length | sizeof(Entry) * (window % TABLE_ENTRIES);
    Entry entry = *(const Entry*)((const u8*)codes.tables + offset);
    if (entry.word & Entry::LONG) {
      entry = codes.sorted[after_length != 0].search<TABLE_BITS + 1, MAX_CODE_BITS>(window);
    }
    bits.skip(entry.all_bits());
    value = entry.value(window);
    after_length = entry.word & Entry::IS_LENGTH;
    return entry;
  }
};
