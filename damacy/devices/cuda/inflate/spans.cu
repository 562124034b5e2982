// Finds where each thread's symbols start, in a round that has a span of bits for each thread.
//
// Nothing marks the start of a symbol, but a reader that starts anywhere soon falls into step with
// the true one. So each thread reads its span from a guess, and again from where the thread before
// it left off, until they agree. The first thread's start is true, so each pass makes at least one
// more thread right. Nothing rests on the guess but the time.

constexpr u32 MAX_SYMBOL_BITS = 48;  // a length and a distance, with their extra bits
static_assert(MAX_SYMBOL_BITS < SHORT_SPAN_BITS && SHORT_SPAN_BITS <= SPAN_BITS);

// The words to stage for a round of so many bits.
__device__ constexpr u32 round_words(u32 bits) {
  return 1 + (bits + MAX_SYMBOL_BITS) / 32 + 1 + BitReader::WORDS_AHEAD;
}
constexpr u32 MAX_ROUND_WORDS = round_words(THREADS * SPAN_BITS);

// Where a thread left off: after a whole symbol.
struct SpanEnd {
  u32 word;  // the position, above the flags of an Entry

  __device__ __forceinline__ u32 position() const { return word >> 12; }
  __device__ __forceinline__ u32 stop() const { return word & Entry::STOPS; }
};
static_assert(Entry::STOPS < 1 << 12 && 32 * MAX_ROUND_WORDS < 1 << 20);

struct SpanMemory {
  SpanEnd ends[THREADS];
  u32 firsts[WARPS], sums[WARPS];
};

struct Round {
  u32 start;    // this thread's first symbol
  u32 bytes;    // that this thread's symbols make
  Sums sums;    // of those
  SpanEnd end;  // of the round
};

// Reads the symbols that start before `limit`, and counts their bytes.
__device__ __forceinline__ SpanEnd read_span(SymbolReader symbols, u32 limit, u32& bytes) {
  bytes = 0;
  Entry entry;
  do {
    entry = symbols.next();
    if (entry.word & Entry::STOPS) break;
    bytes += symbols.after_length ? symbols.value : 1;
  } while (symbols.bits.position < limit || symbols.after_length);
  return {symbols.bits.position << 12 | (entry.word & Entry::STOPS)};
}

// The first `threads` threads take a span each, from `first` on. The round ends with the block.
__device__ __forceinline__ Round find_spans(const BlockCodes& codes, const u32* staged, u32 first,
                                            u32 span_bits, u32 threads, SpanMemory& memory) {
  const u32 self = threadIdx.x, limit = first + (self + 1) * span_bits;
  Round round = {limit - span_bits};
  SpanEnd end = {};
  bool must_read = self < threads;
  u32 doubt;  // twice the first thread that must read again, or one more for one that is the last
  do {
    if (must_read) {
      memory.ends[self] = end = read_span({codes, {staged, round.start}}, limit, round.bytes);
    }
    __syncthreads();
    must_read = false;
    if (self && self < threads) {
      const SpanEnd before = memory.ends[self - 1];
      must_read = !before.stop() && before.position() != round.start;
      if (must_read) round.start = before.position();
    }
    const bool is_last = end.stop() || self + 1 == threads;
    doubt = first_of_threads(must_read ? 2 * self : is_last ? 2 * self + 1 : NOBODY, memory.firsts);
  } while (doubt % 2 == 0);
  round.end = memory.ends[doubt / 2];
  if (self > doubt / 2) round.bytes = 0;
  round.sums = sum_of_threads(round.bytes, memory.sums);
  return round;
}
