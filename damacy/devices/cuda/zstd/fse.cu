// FSE table descriptions and decoding tables (RFC 8878, 4.1.1). One lane builds a table.

// A cell, from its lowest bit: the symbol's number of additional bits (a byte), Number_of_Bits (a
// byte), the symbol (6 bits), a spare bit, and Baseline >> Number_of_Bits (9). So one instruction
// adds either count or both to a sum, and one funnel shift gives a state's successor.
constexpr u32 STATE_BITS_SHIFT = 8, SYMBOL_SHIFT = 16, SYMBOL_BITS = 6, BASELINE_SHIFT = 23;
constexpr u32 SYMBOL_MASK = (1 << SYMBOL_BITS) - 1;
constexpr int LESS_THAN_ONE = -1;

struct Distribution {
  short counts[1 << SYMBOL_BITS];
  u32 symbols, accuracy_log;
};

// Returns where the description ends, or 0 if it is invalid.
__device__ __forceinline__ u32 read_distribution(const u8* source, u32 at, u32 end, u32 max_symbols,
                                                 u32 max_log, Distribution& distribution) {
  const u8* bytes = source + at;
  const u32 nbytes = end - at, accuracy_log = bits_at(bytes, nbytes, 0, 4) + 5;
  if (accuracy_log > max_log) return 0;
  u32 position = 4, symbols = 0;
  for (u32 left = 1 << accuracy_log; left;) {
    if (symbols == max_symbols) return 0;
    const u32 width = highest_bit(left + 1), long_values = left + 2 - (1 << width);
    const u32 bits = bits_at(bytes, nbytes, position, width + 1);
    u32 value = bits & ((1 << width) - 1);
    position += width;
    if (value + long_values >= 1u << width) {
      ++position;
      if (bits >> width) value += long_values;
    }
    distribution.counts[symbols++] = (int)value - 1;
    left -= value ? value - 1 : 1;
    for (u32 zeros = 3; value == 1 && zeros == 3; position += 2) {
      zeros = bits_at(bytes, nbytes, position, 2);
      if (symbols + zeros > max_symbols) return 0;
      for (u32 i = 0; i < zeros; ++i) distribution.counts[symbols++] = 0;
    }
  }
  distribution.symbols = symbols;
  distribution.accuracy_log = accuracy_log;
  return position <= 8 * (u64)nbytes ? at + divide_up(position, 8) : 0;
}

// Uses up the distribution. `fields_of(symbol)` gives the part of a cell that the symbol decides.
// The counts fill the table exactly, so whatever bits follow, a state never leaves it.
template <typename Fields>
__device__ __forceinline__ void build_table(Distribution& distribution, u32* cells,
                                            Fields fields_of) {
  const u32 log = distribution.accuracy_log, size = 1 << log, symbols = distribution.symbols;
  u32 spread = size;
#pragma unroll 1
  for (u32 symbol = 0; symbol < symbols; ++symbol) {
    if (distribution.counts[symbol] == LESS_THAN_ONE) cells[--spread] = symbol;
  }
  const u32 step = (size >> 1) + (size >> 3) + 3;
  // One flat loop, so that lanes with different distributions stay in step.
  int symbol = -1, left = 0;
#pragma unroll 1
  for (u32 i = 0, place = 0; i < size; ++i, place = (place + step) & (size - 1)) {
    if (place >= spread) continue;
    while (left <= 0) left = distribution.counts[++symbol];
    cells[place] = symbol;
    --left;
  }
#pragma unroll 2
  for (u32 state = 0; state < size; ++state) {
    const u32 its_symbol = cells[state];
    const u32 rank = state < spread ? distribution.counts[its_symbol]++ : 1;
    const u32 bits = log - highest_bit(rank), baseline = rank - (size >> bits);
    cells[state] = fields_of(its_symbol) | bits << STATE_BITS_SHIFT | baseline << BASELINE_SHIFT;
  }
}
