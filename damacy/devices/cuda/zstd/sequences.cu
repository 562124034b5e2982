// The Sequences_Section (RFC 8878, 3.1.1.3.2). Following the three FSE states is serial, so one
// lane does that for a block and nothing else: it notes each sequence's codes and position, from
// which `read_sequence` later gets the values of many sequences at once.

constexpr u32 MAX_SEQUENCE_BITS = 31 + 16 + 16 + 9 + 9 + 8;
static_assert(ROUND_SEQUENCES * MAX_SEQUENCE_BITS - MAX_SEQUENCE_BITS <= BITS_PER_REFILL);

struct Alphabet {
  u32 symbols, max_log, first_cell, predefined_symbols, predefined_log;
  signed char predefined[53];
};
constexpr u32 OFFSET_CELLS = 512, MATCH_CELLS = 768, ALL_CELLS = 1280;
__device__ const Alphabet ALPHABETS[Code::KINDS] = {
    {36, 9, 0, 36, 6, {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1,  1,  2,  2,
                       2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1}},
    {32, 8, OFFSET_CELLS, 29, 5, {1, 1, 1, 1, 1, 1, 2, 2, 2, 1,  1,  1,  1,  1, 1,
                                  1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1}},
    {53, 9, MATCH_CELLS, 53, 6, {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1,  1,  1,  1,  1,  1,  1, 1,
                                 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1,  1,  1,  1,  1,  1, 1,
                                 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}},
};

// For each code, Baseline << 8 | Number_of_Bits. Each range starts where the one before it ends.
struct LengthCodes {
  u32 literals[36], match[53];

  __device__ constexpr LengthCodes() : literals(), match() {
    const u32 literals_bits[] = {1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
    const u32 match_bits[] = {1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
    for (u32 code = 0, baseline = 0; code < 36; ++code) {
      const u32 bits = code < 16 ? 0 : literals_bits[code - 16];
      literals[code] = baseline << 8 | bits;
      baseline += 1 << bits;
    }
    for (u32 code = 0, baseline = MIN_MATCH; code < 53; ++code) {
      const u32 bits = code < 32 ? 0 : match_bits[code - 32];
      match[code] = baseline << 8 | bits;
      baseline += 1 << bits;
    }
  }
};
__device__ constexpr LengthCodes LENGTH_CODES;

struct SequencesMemory {
  u32 cells[ALL_CELLS];
  union {
    Distribution distribution;
    Ring ring;
  };
  u32 accuracy_logs[Code::KINDS];
};

// Returns where the table's description ends, or 0 if it is invalid.
__device__ __forceinline__ u32 read_table_description(const u8* source, u32 at, u32 end, u32 kind,
                                                      u32 mode, Distribution& distribution) {
  const Alphabet& alphabet = ALPHABETS[kind];
  if (mode == Mode::REPEAT) return at;
  if (mode == Mode::FSE_COMPRESSED) {
    return read_distribution(source, at, end, alphabet.symbols, alphabet.max_log, distribution);
  }
  const bool single = mode == Mode::RLE;
  if (single && (at == end || __ldg(source + at) >= alphabet.symbols)) return 0;
  const u32 symbols = single ? __ldg(source + at) + 1 : alphabet.predefined_symbols;
#pragma unroll 1
  for (u32 i = 0; i < symbols; ++i) {
    distribution.counts[i] = single ? i + 1 == symbols : alphabet.predefined[i];
  }
  distribution.symbols = symbols;
  distribution.accuracy_log = single ? 0 : alphabet.predefined_log;
  return at + single;
}

// Returns where the block's bitstream starts, or 0 if a table is invalid.
__device__ __forceinline__ u32 build_sequence_tables(const u8* source, const Block& block,
                                                     SequencesMemory& memory) {
  u32 at = block.modes_at + 1;
#pragma unroll 1
  for (u32 kind = 0; kind < Code::KINDS; ++kind) {
    // A repeated table is read again from its own block, past the tables before it there.
    const u32 modes_at = block.table_modes_at[kind], modes = __ldg(source + modes_at);
    const bool repeated = modes_at != block.modes_at;
    u32 cursor = repeated ? modes_at + 1 : at;
#pragma unroll 1
    for (u32 each = repeated ? 0 : kind; each <= kind && cursor; ++each) {
      cursor = read_table_description(source, cursor, block.end, each, mode_of(modes, each),
                                      memory.distribution);
    }
    if (!cursor) return 0;
    if (!repeated) at = cursor;
    memory.accuracy_logs[kind] = memory.distribution.accuracy_log;
    const u32* lengths = kind == Code::MATCH_LENGTH ? LENGTH_CODES.match : LENGTH_CODES.literals;
    build_table(memory.distribution, memory.cells + ALPHABETS[kind].first_cell, [=](u32 code) {
      if (kind == Code::OFFSET) return code;
      return (__ldg(lengths + code) & 0xFF) | code << SYMBOL_SHIFT;
    });
  }
  return at;
}

// Weights for the two counts of a cell, as signed bytes.
constexpr int ADDITIONAL_BITS = 1, STATE_BITS = 1 << STATE_BITS_SHIFT, LESS_ALL_BITS = 0xFFFF;

__device__ __forceinline__ int add_bits(int weights, u32 cell, int sum = 0) {
#if __CUDA_ARCH__ >= 610  // CUDA 12.0's NVRTC lacks `__dp4a`
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(cell), "r"(weights));
  return sum;
#else
  return sum + (signed char)weights * (u8)cell + (signed char)(weights >> 8) * (u8)(cell >> 8);
#endif
}

// From a sequence's cells. An offset's code is its number of additional bits.
__device__ __forceinline__ u32 record_of(u32 literals, u32 match, u32 offset, int position) {
  return (match >> SYMBOL_SHIFT) << MATCH_CODE_SHIFT |
         (literals >> SYMBOL_SHIFT & SYMBOL_MASK) << LITERALS_CODE_SHIFT |
         (offset & 31) << POSITION_BITS | (position & POSITION_MASK);
}

// Runs on to the end of the last round; the records past the block's count mean nothing.
__device__ __forceinline__ void follow_states(const Bitstream& stream, SequencesMemory& memory,
                                              Round* rounds, u32 count) {
  Reader reader(stream, memory.ring);
  reader.refill();
  Window first = reader.window();
  const u32* logs = memory.accuracy_logs;
  u32 literals_state = first.take(logs[Code::LITERALS_LENGTH]);
  u32 offset_state = first.take(logs[Code::OFFSET]);
  u32 match_state = first.take(logs[Code::MATCH_LENGTH]);
  reader.position -= (int)(logs[0] + logs[1] + logs[2]);

  const auto next_record = [&] {
    const Window window = reader.window();
    const u32 literals = memory.cells[literals_state];
    const u32 match = (memory.cells + MATCH_CELLS)[match_state];
    const u32 offset = (memory.cells + OFFSET_CELLS)[offset_state];
    // The additional bits come first: up to 32 of the lengths, and up to 31 of the offset.
    const u32 length_bits = add_bits(ADDITIONAL_BITS, match, add_bits(ADDITIONAL_BITS, literals));
    const u32 bits = __funnelshift_l(__funnelshift_lc(window.low, window.middle, length_bits),
                                     __funnelshift_lc(window.middle, window.high, length_bits),
                                     offset);
    const auto successor = [&](u32 cell, u32 skipped) {
      return __funnelshift_l(bits << skipped, cell >> BASELINE_SHIFT, add_bits(STATE_BITS, cell));
    };
    const u32 literals_bits = add_bits(STATE_BITS, literals);
    literals_state = successor(literals, 0);
    match_state = successor(match, literals_bits);
    offset_state = successor(offset, add_bits(STATE_BITS, match, literals_bits));
    const u32 record = record_of(literals, match, offset, reader.position);
    reader.position = add_bits(LESS_ALL_BITS, literals, reader.position);
    reader.position = add_bits(LESS_ALL_BITS, match, reader.position);
    reader.position = add_bits(LESS_ALL_BITS, offset, reader.position);
    return record;
  };
#pragma unroll 1
  for (u32 round = 0; round < divide_up(count, ROUND_SEQUENCES); ++round) {
    reader.refill();
#pragma unroll
    for (uint4& four : rounds[round].records) {
      four = uint4{next_record(), next_record(), next_record(), next_record()};
    }
  }
}

// For a whole warp. Each lane has its own block and memory; those with no block pass null.
__device__ __forceinline__ void decode_sequences(const Job* jobs, Block* block, Round* rounds,
                                                 SequencesMemory& memory) {
  const bool active = block && block->sequence_count;
  const Job& job = jobs[active ? block->stream : 0];
  const u32 at = active ? build_sequence_tables(job.source, *block, memory) : 0;
  const bool found = at && at < block->end && __ldg(job.source + block->end - 1);
  if (active && !found) job.fail(Status::SEQUENCES);
  __syncwarp();
  if (found) {
    block->bitstream_at = at;
    follow_states(Bitstream(job, at, block->end), memory, rounds + block->first_round,
                  block->sequence_count);
  }
  __syncwarp();
}

struct Sequence {
  u32 literals_length, match_length, offset_value;
  int end;  // the position after its additional bits
};

// `earlier` is a position not more than POSITION_MASK bits before the sequence's.
__device__ __forceinline__ Sequence read_sequence(const Bitstream& stream, u32 record,
                                                  int earlier) {
  const int position = earlier - (int)((earlier - record) & POSITION_MASK);
  const u32 offset_bits = record >> POSITION_BITS & 31;
  const u32 literals = __ldg(&LENGTH_CODES.literals[record >> LITERALS_CODE_SHIFT & SYMBOL_MASK]);
  const u32 match = __ldg(&LENGTH_CODES.match[record >> MATCH_CODE_SHIFT]);
  Window window = stream.short_window(position);
  Sequence sequence;
  sequence.offset_value = (1u << offset_bits) + window.take(offset_bits);
  sequence.match_length = (match >> 8) + window.take(match);
  sequence.literals_length = (literals >> 8) + window.take(literals);
  sequence.end = position - (int)(offset_bits + ((match + literals) & 0xFF));
  return sequence;
}
