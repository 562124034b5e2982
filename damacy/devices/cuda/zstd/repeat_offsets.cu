// Repeat offsets (RFC 8878, 3.1.1.5), for a batch of sequences at once.
//
// Each thread states the three offsets after its sequence: as values, or as links to those before
// it. All then follow links and publish how far they got, which halves every chain at each step.
// Any entry that a thread may see is true, so the steps need no barrier between them.

// A value is offset + BIAS, so that no run of "Repeated_Offset1 - 1" can make it look like a link.
// A link is LINK | entry << 16 | (0xFFFF - what to subtract).
constexpr u32 LINK = 1u << 31, BIAS = 1024, NEW_OFFSET = 4;
static_assert(THREADS < BIAS && MAX_STREAM_BYTES + BIAS < LINK);

struct OffsetHistory {
  volatile u32 entries[3 * (THREADS + 1)];  // the first three hold the offsets before the batch

  __device__ __forceinline__ void start_frame() {
    entries[0] = BIAS + 1;
    entries[1] = BIAS + 4;
    entries[2] = BIAS + 8;
  }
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
