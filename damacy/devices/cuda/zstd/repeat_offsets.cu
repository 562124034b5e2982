// Repeat offsets (RFC 8878, 3.1.1.5), for a batch of sequences at once.
//
// Each thread states the three offsets after its sequence: as values, or as links to those before
// it. All then follow links and publish how far they got, which halves every chain at each step.
// Any entry that a thread may see is true, so the steps need no barrier between them.

// A value is offset + BIAS, so that no run of "Repeated_Offset1 - 1" can make it look like a link.
// A link is LINK | entry << 16 | (0xFFFF - what to subtract).
constexpr u32 LINK = 1u << 31, BIAS = 1024, NEW_OFFSET = 4;
static_assert(THREADS < BIAS);

// Where the offsets before a block are not known yet, three values above all others stand for them.
// Each has a span below it, from which all of a block's sequences may subtract.
constexpr u32 UNKNOWN_SPAN = 1 << 17, UNKNOWN = MAX_STREAM_BYTES + UNKNOWN_SPAN;
static_assert(MAX_BLOCK_BYTES / MIN_MATCH + THREADS < UNKNOWN_SPAN && BIAS < UNKNOWN_SPAN);
static_assert(UNKNOWN + 3 * UNKNOWN_SPAN <= LINK);

// The three repeat offsets between two blocks, as values.
struct Offsets {
  u32 values[3];

  __device__ __forceinline__ static Offsets of_new_frame() {
    return {BIAS + 1, BIAS + 4, BIAS + 8};
  }

  __device__ __forceinline__ static Offsets unknown() {
    constexpr u32 FIRST = UNKNOWN + UNKNOWN_SPAN - 1;
    return {FIRST, FIRST + UNKNOWN_SPAN, FIRST + 2 * UNKNOWN_SPAN};
  }

  // Puts `before` in place of the unknown ones. None falls below offset 0, which is invalid.
  __device__ __forceinline__ Offsets given(const Offsets& before) const {
    Offsets known = *this;
    for (u32& value : known.values) {
      if (value < UNKNOWN) continue;
      const u32 slot = (value - UNKNOWN) / UNKNOWN_SPAN, less = ~(value - UNKNOWN) % UNKNOWN_SPAN;
      const u32* three = before.values;
      value = max(slot == 0 ? three[0] : slot == 1 ? three[1] : three[2], BIAS + less) - less;
    }
    return known;
  }
};

struct OffsetHistory {
  volatile u32 entries[3 * (THREADS + 1)];  // the first three hold the offsets before the batch

  __device__ __forceinline__ void start(const Offsets& offsets) {
    for (u32 i = 0; i < 3; ++i) entries[i] = offsets.values[i];
  }

  __device__ __forceinline__ Offsets latest() const { return {entries[0], entries[1], entries[2]}; }
};

struct RepeatOffsets {
  u32 slots[3] = {};

  __device__ __forceinline__ void state(const Sequence& sequence, OffsetHistory& history) {
    const auto link = [](u32 slot) { return LINK | (3 * threadIdx.x + slot) << 16 | 0xFFFF; };
    const u32 value = sequence.offset_value;
    const u32 choice = value > 3 ? NEW_OFFSET : value - (sequence.literals_length != 0);
    slots[0] = choice == NEW_OFFSET ? min(value - 3, MAX_STREAM_BYTES) + BIAS
               : choice == 3        ? link(0) - 1
                                    : link(choice);
    slots[1] = link(choice == 0 ? 1 : 0);
    slots[2] = link(choice <= 1 ? 2 : 1);
    store(history, threadIdx.x + 1);
  }

  // After a barrier. Returns the sequence's offset, which is invalid unless it is positive.
  __device__ __forceinline__ int resolve(OffsetHistory& history) {
    while ((slots[0] | slots[1] | slots[2]) & LINK) {
      for (u32& slot : slots) {
        if (slot & LINK) slot = history.entries[slot >> 16 & 0x7FFF] - (~slot & 0xFFFF);
      }
      store(history, threadIdx.x + 1);
    }
    return (int)(slots[0] - BIAS);
  }

  __device__ __forceinline__ void store(OffsetHistory& history, u32 row) const {
    for (u32 i = 0; i < 3; ++i) history.entries[3 * row + i] = slots[i];
  }
};
