// The codes of a block, from its header (RFC 1951, 3.2.6 and 3.2.7).

namespace BlockType { enum { STORED, FIXED, DYNAMIC }; }

// The lengths of a dynamic block's codes are themselves written in a code: the header's code.
constexpr u32 HEADER_SYMBOLS = 19, HEADER_CODE_BITS = 7, REPEAT_SYMBOL = 16;
constexpr u32 MAX_HEADER_BITS =
    17 + 3 * HEADER_SYMBOLS + HEADER_CODE_BITS * (LITERAL_SYMBOLS + DISTANCE_SYMBOLS);
constexpr u32 HEADER_WORDS = 1 + MAX_HEADER_BITS / 32 + BitReader::WORDS_AHEAD;
__device__ constexpr u8 HEADER_ORDER[HEADER_SYMBOLS] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                                        11, 4,  12, 3, 13, 2, 14, 1, 15};

// Its value is a length, or REPEAT_SYMBOL for the one before, and in the low byte how many have it.
__device__ __forceinline__ Entry run_of_lengths(u32 symbol) {
  if (symbol < REPEAT_SYMBOL) return Entry::of(symbol << 8 | 1, 0);
  if (symbol == REPEAT_SYMBOL) return Entry::of(symbol << 8 | 3, 2);
  return symbol == REPEAT_SYMBOL + 1 ? Entry::of(3, 3) : Entry::of(11, 7);
}

struct SymbolCounts {
  u32 literals, distances, header;

  __device__ __forceinline__ static SymbolCounts read(BitReader& bits) {
    const u32 fields = bits.take(14);
    return {257 + fields % 32, 1 + fields / 32 % 32, 4 + fields / 1024};
  }
  __device__ __forceinline__ bool are_valid() const {
    return literals <= USED_LITERAL_SYMBOLS && distances <= USED_DISTANCE_SYMBOLS;
  }
};

struct HeaderMemory {
  SymbolSets sets[3];
  SortedCode code;
  Entry table[1 << HEADER_CODE_BITS];
  u8 header_lengths[HEADER_SYMBOLS], lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS];
  u32 end;  // the position after the header, or NOBODY if its runs are invalid
};

// A warp reads the runs. This is the one part of a block that is serial.
__device__ __forceinline__ u32 read_lengths(BitReader bits, u32 count, HeaderMemory& memory) {
  u32 done = 0, length = REPEAT_SYMBOL;
  while (done < count) {
    const u32 window = bits.peek();
    const Entry entry = memory.table[low_bits(window, HEADER_CODE_BITS)];
    bits.skip(entry.all_bits());
    const u32 run = entry.value(window), times = run % 256;
    if (run >> 8 != REPEAT_SYMBOL) length = run >> 8;
    // Only zeros, which are there already, come more than 32 times.
    if (lane() < times && done + lane() < count) memory.lengths[done + lane()] = length;
    done += times;
  }
  return done == count ? bits.position : NOBODY;
}

// All threads build a block's codes, and leave `bits` after its header. False if it is invalid.
__device__ __forceinline__ bool read_codes(u32 type, BitReader& bits, HeaderMemory& memory,
                                           BlockCodes& codes) {
  for (u32 i = threadIdx.x; i < sizeof(memory) / 4; i += THREADS) ((u32*)&memory)[i] = 0;
  __syncthreads();
  SymbolCounts counts = {LITERAL_SYMBOLS, DISTANCE_SYMBOLS, 0};
  if (type == BlockType::FIXED) {
    for (u32 i = threadIdx.x; i < sizeof(memory.lengths); i += THREADS) {
      memory.lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < LITERAL_SYMBOLS ? 8 : 5;
    }
    __syncthreads();
  } else {
    counts = SymbolCounts::read(bits);
    if (!counts.are_valid()) return false;
    if (threadIdx.x < counts.header) {
      BitReader own(bits.staged, bits.position + 3 * threadIdx.x);
      memory.header_lengths[HEADER_ORDER[threadIdx.x]] = own.peek() % 8;
    }
    __syncthreads();
    sort_code(memory.header_lengths, HEADER_SYMBOLS, run_of_lengths, memory.sets[2], memory.code);
    if (!memory.code.is_complete()) return false;
    fill_table<HEADER_CODE_BITS>(memory.code, memory.table);
    __syncthreads();
    if (warp() == 0) {
      const BitReader runs(bits.staged, bits.position + 3 * counts.header);
      const u32 end = read_lengths(runs, counts.literals + counts.distances, memory);
      if (lane() == 0) memory.end = end;
    }
    __syncthreads();
    const bool repeats_nothing = memory.lengths[0] == REPEAT_SYMBOL;
    if (memory.end == NOBODY || repeats_nothing || !memory.lengths[END_SYMBOL]) return false;
    bits.position = memory.end;
  }
  sort_code(memory.lengths, counts.literals, literal_or_length, memory.sets[0], codes.sorted[0]);
  sort_code(memory.lengths + counts.literals, counts.distances, distance, memory.sets[1],
            codes.sorted[1]);
  if (!codes.sorted[0].is_valid() || !codes.sorted[1].is_valid()) return false;
  for (u32 i = 0; i < 2; ++i) fill_table<TABLE_BITS>(codes.sorted[i], codes.tables[i]);
  return true;
}
