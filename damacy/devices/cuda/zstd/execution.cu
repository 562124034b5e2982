// Sequence execution (RFC 8878, 3.1.1.4) by one thread block.
//
// The output of a batch of sequences is made in tiles, where threads take bytes and not sequences.
// So long and short copies cost the same for each byte, and loads and stores are coalesced. A
// byte's origin is a literal or an earlier byte; origins within the tile are followed, as in
// repeat_offsets.cu, until all lie before it.

constexpr u32 WARP_BYTES = 32 * ROWS, TILE_BYTES = WARPS * WARP_BYTES;
constexpr u32 LITERAL = 1u << 31;  // marks an origin
static_assert(ROWS <= 32);

// To the offset of a byte of a sequence, add one of the steps to get its origin.
struct alignas(16) Copy {
  u32 match_start, literal_step, match_step;
};

struct ExecutionMemory {
  Copy copies[THREADS];
  union {
    volatile u32 origins[TILE_BYTES];
    ChecksumMemory checksum;
  };
  alignas(16) u32 starts[WARPS][ROWS];  // a bit for each byte of the tile that starts a sequence
  u32 first_sequence[WARPS];            // that of each warp's first byte
  BatchMemory batch;
};

// All threads hold the same values, and take the same way through every method.
//
// The `Output` is a whole stream's bytes (whole_streams.cu) or a segment's cells (segments.cu). It
// takes the offsets from its `start` to its `stop`. `load` gives what lies at an origin, to be
// stored at the `address` of an offset.
template <typename Output>
struct Execution {
  const Job& job;
  ExecutionMemory& memory;
  Output output;
  u32 written = 0, frame_start = 0;

  __device__ __forceinline__ Execution(const Job& job, ExecutionMemory& memory, Output output)
      : job(job), memory(memory), output(output) {
    clear_starts();
  }

  // False if the block is invalid, and then the job has its status.
  // The literals after the last sequence count as one more sequence, with no match.
  __device__ __forceinline__ bool run(const Block& block, const Round* rounds, u32 literals_at) {
    const u32 count = block.sequence_count, literals_end = literals_at + block.literal_count;
    BatchReader reader(job, block, rounds, memory.batch);
    for (u32 first = 0; first <= count && written < output.stop; first += THREADS) {
      Batch batch = reader.read(first);
      if (batch.all_literals > literals_end - literals_at) return fail(Status::SEQUENCES);
      if (batch.all_matched > literals_at - written) return fail(Status::TARGET_TOO_SMALL);
      u32 end = written + batch.literals + batch.matched;
      u32 batch_end = written + batch.all_literals + batch.all_matched;
      const u32 match_start = end - batch.match_length;
      const u32 start = match_start - batch.literals_length;
      const u32 literal_step = literals_at + batch.literals - match_start;
      if (batch.is_real && (u32)batch.offset > match_start - frame_start) {
        batch.fault = Status::OFFSET;
      }
      literals_at += batch.all_literals;
      u32 stop = batch_end;
      if (first + THREADS > count) {
        const bool in_place = Output::HOLDS_LITERALS && literals_at == batch_end;
        batch_end += literals_end - literals_at;
        if (!in_place) stop = batch_end;
        if (first + threadIdx.x == count) end = stop;
      }
      const u32 literals_stop = batch.is_real ? match_start : end;
      memory.copies[threadIdx.x] = {literals_stop, literal_step + LITERAL, 0u - batch.offset};
      if (!reader.accept(batch)) return false;

      stop = min(stop, output.stop);
      for (u32 from = max(written, output.start); from < stop; from += TILE_BYTES) {
        write_tile(from, stop, start, end);
      }
      written = batch_end;
    }
    return true;
  }

  __device__ __forceinline__ bool fail(int reason) const {
    if (threadIdx.x == 0) job.fail(reason);
    return false;
  }

 private:
  __device__ __forceinline__ void clear_starts() {
    if (threadIdx.x % 32 < ROWS) memory.starts[threadIdx.x / 32][threadIdx.x % 32] = 0;
  }

  // This thread's sequence makes the bytes from `start` to `end`.
  __device__ __forceinline__ void mark_sequence(u32 from, u32 start, u32 end) {
    if (start == end || end <= from || start >= from + TILE_BYTES) return;
    const u32 place = max(start, from) - from, last = min(end - from, TILE_BYTES) - 1;
    if (place % WARP_BYTES) {
      atomicOr(&memory.starts[place / WARP_BYTES][place / 32 % ROWS], 1u << place % 32);
    }
#pragma unroll 1
    for (u32 warp = divide_up(place, WARP_BYTES); warp <= last / WARP_BYTES; ++warp) {
      memory.first_sequence[warp] = threadIdx.x;
    }
  }

  __device__ __forceinline__ void write_tile(u32 from, u32 stop, u32 start, u32 end) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, place = warp * WARP_BYTES + lane;
    const int left = (int)(stop - from - place);  // this thread has the rows below left / 32
    mark_sequence(from, start, end);
    __syncthreads();

    u32 origins[ROWS];
    const auto publish = [&] {
      for (u32 row = 0; row < ROWS; ++row) memory.origins[place + 32 * row] = origins[row];
    };
    if (left > 0) {
      u32 sequence = memory.first_sequence[warp];
#pragma unroll
      for (u32 row = 0; row < ROWS; ++row) {
        const u32 starts = memory.starts[warp][row], at = from + place + 32 * row;
        const Copy copy = memory.copies[sequence + __popc(starts << (31 - lane))];
        sequence += __popc(starts);
        // Counted from the tile's start, so that one comparison finds those within it.
        const u32 step = at < copy.match_start ? copy.literal_step : copy.match_step;
        origins[row] = (int)(32 * row) < left ? place + 32 * row + step : LITERAL;
      }
      publish();
    }
    __syncthreads();

    clear_starts();
    typename Output::Loaded loaded[ROWS];
    if (left > 0) {
      for (;;) {
        u32 least = origins[0];
#pragma unroll
        for (u32 row = 1; row < ROWS; ++row) least = min(least, origins[row]);
        if (least >= TILE_BYTES) break;
#pragma unroll
        for (u32& origin : origins) {
          if (origin < TILE_BYTES) origin = memory.origins[origin];
        }
        publish();
      }
#pragma unroll
      for (u32 row = 0; row < ROWS; ++row) loaded[row] = output.load(from + origins[row]);
    }
    __syncthreads();  // the tile may cover literals that it uses

    auto* const out = output.address(from + min(place, stop - from));
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      if ((int)(32 * row) < left) out[32 * row] = loaded[row];
    }
  }
};
