// Sequence execution (RFC 8878, 3.1.1.4): a thread block for each stream.
//
// Sequences are taken in batches, one to a thread, and their output is made in tiles, where threads
// take bytes and not sequences. So long and short copies cost the same for each byte, and loads
// and stores are coalesced. A byte's origin is a literal or an earlier byte; origins within the
// tile are followed, as in repeat_offsets.cu, until all lie in memory that is already written.

constexpr u32 WARPS = THREADS / 32, WARP_BYTES = 32 * ROWS, TILE_BYTES = WARPS * WARP_BYTES;
constexpr u32 LITERAL = 1u << 31;  // marks an origin
static_assert((THREADS + 1) * MAX_SEQUENCE_BITS <= POSITION_MASK && ROWS <= 32);

// To the offset of a byte of a sequence, add one of the steps to get its origin.
struct alignas(16) Copy {
  u32 match_start, literal_step, match_step;
};

struct ExecutionMemory {
  Copy copies[THREADS];
  volatile u32 origins[TILE_BYTES];
  alignas(16) u32 starts[WARPS][ROWS];  // a bit for each byte of the tile that starts a sequence
  u32 first_sequence[WARPS];            // that of each warp's first byte
  u32 literal_sums[WARPS], match_sums[WARPS];
  int position;  // in the bitstream, after the batch
  OffsetHistory history;
};

__device__ __forceinline__ u32 warp_prefix_sum(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 below = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += below;
  }
  return value;
}

// Adds the sums of the warps before this one to `prefix`, and returns the sum of all.
__device__ __forceinline__ u32 add_earlier_warps(const u32 (&sums)[WARPS], u32& prefix) {
  const u32 lane = threadIdx.x % 32, sum = lane < WARPS ? sums[lane] : 0;
  u32 earlier = lane < threadIdx.x / 32 ? sum : 0, total = sum;
#if __CUDA_ARCH__ >= 800
  earlier = __reduce_add_sync(ALL_LANES, earlier);
  total = __reduce_add_sync(ALL_LANES, total);
#else
  for (u32 warp = earlier = total = 0; warp < WARPS; total += sums[warp++]) {
    if (warp == threadIdx.x / 32) earlier = total;
  }
#endif
  prefix += earlier;
  return total;
}

// All threads hold the same values, and take the same way through every method.
struct Execution {
  const Job& job;
  ExecutionMemory& memory;
  u8* const target;
  u32 written = 0, frame_start = 0;

  __device__ __forceinline__ Execution(const Job& job, ExecutionMemory& memory)
      : job(job), memory(memory), target(in_global(job.target)) {
    clear_starts();
  }

  // False if the block is invalid, and then the job has its status.
  __device__ __forceinline__ bool run(const Block& block, const Round* rounds) {
    if (block.opens_frame) {
      frame_start = written;
      if (threadIdx.x == 0) memory.history.start_frame();
    }
    u32 literals_at = block.literals_target;
    if (block.literals_type < LiteralsType::COMPRESSED) {
      if (!block.sequence_count) literals_at = written;
      copy_plain_literals(block, target + literals_at);
    }
    const u32 block_start = written;
    if (!run_sequences(block, (const u32*)(rounds + block.first_round), literals_at)) return false;
    if (written - block_start > block.most_bytes) return fail(Status::BLOCK);
    return !block.closes_frame || close_frame(block);
  }

  __device__ __forceinline__ void report_size() const {
    if (threadIdx.x == 0) *job.actual_bytes = written;
  }

 private:
  __device__ __forceinline__ bool fail(int reason) const {
    if (threadIdx.x == 0) job.fail(reason);
    return false;
  }

  __device__ __forceinline__ void clear_starts() {
    if (threadIdx.x % 32 < ROWS) memory.starts[threadIdx.x / 32][threadIdx.x % 32] = 0;
  }

  __device__ __forceinline__ void copy_plain_literals(const Block& block, u8* out) {
    const u8* source = job.source + block.literals_at;
    const u32 count = block.literal_count;
    const u32 last = block.literals_type == LiteralsType::RAW ? count - 1 : 0;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < count; at += TILE_BYTES) {
      u8 bytes[ROWS];  // all loads first, so that they overlap
      for (u32 row = 0; row < ROWS; ++row) {
        bytes[row] = __ldg(source + min(at + row * THREADS, last));
      }
      for (u32 row = 0; row < ROWS; ++row) {
        if (at + row * THREADS < count) out[at + row * THREADS] = bytes[row];
      }
    }
  }

  __device__ __forceinline__ bool close_frame(const Block& block) {
    const u32 size = written - frame_start;
    if (block.content_size != UNSTATED && block.content_size != size) {
      return fail(Status::CONTENT_SIZE);
    }
    if (!block.checksum_at) return true;
    __syncthreads();
    const bool differs = threadIdx.x == 0 && (u32)xxh::hash(target + frame_start, size) !=
                                                 little_endian(job.source + block.checksum_at, 4);
    return !__syncthreads_or(differs) || fail(Status::CHECKSUM);
  }

  // The literals after the last sequence count as one more sequence, with no match.
  __device__ __forceinline__ bool run_sequences(const Block& block, const u32* records,
                                                u32 literals_at) {
    const u32 count = block.sequence_count, literals_end = literals_at + block.literal_count;
    const Bitstream stream(job, count ? block.bitstream_at : block.end, block.end);
    int position = stream.top;
    u32 record = threadIdx.x < count ? records[threadIdx.x] : 0;
    for (u32 first = 0; first <= count; first += THREADS) {
      const u32 index = first + threadIdx.x;
      const bool is_real = index < count;
      const bool is_last = is_real && (index + 1 == count || threadIdx.x + 1 == THREADS);
      int fault = Status::OK;
      Sequence sequence = {};
      RepeatOffsets offsets;
      if (is_real) {
        sequence = read_sequence(stream, record, position);
        if (index + THREADS < count) record = records[index + THREADS];
        const int unread = sequence.end - stream.bottom;
        if (index + 1 == count ? unread != 0 : unread < 0) fault = Status::SEQUENCES;
        if (is_last) memory.position = sequence.end;
        offsets.state(sequence, memory.history);
      }
      u32 literals = warp_prefix_sum(sequence.literals_length);
      u32 matched = warp_prefix_sum(sequence.match_length);
      if (threadIdx.x % 32 == 31) {
        memory.literal_sums[threadIdx.x / 32] = literals;
        memory.match_sums[threadIdx.x / 32] = matched;
      }
      __syncthreads();

      position = memory.position;
      u32 all_literals = add_earlier_warps(memory.literal_sums, literals);
      const u32 all_matched = add_earlier_warps(memory.match_sums, matched);
      if (all_literals > literals_end - literals_at) return fail(Status::SEQUENCES);
      if (all_matched > literals_at - written) return fail(Status::TARGET_TOO_SMALL);
      u32 end = written + literals + matched, batch_end = written + all_literals + all_matched;
      const u32 match_start = end - sequence.match_length;
      const u32 start = match_start - sequence.literals_length;
      const u32 literal_step = literals_at + literals - match_start;
      const int offset = offsets.resolve(memory.history);
      if (is_real && (offset <= 0 || (u32)offset > match_start - frame_start)) {
        fault = Status::OFFSET;
      }
      literals_at += all_literals;
      u32 stop = batch_end;
      if (first + THREADS > count) {
        const bool in_place = literals_at == batch_end;
        batch_end += literals_end - literals_at;
        if (!in_place) stop = batch_end;
        if (index == count) end = stop;
      }
      const u32 literals_stop = is_real ? match_start : end;
      memory.copies[threadIdx.x] = {literals_stop, literal_step + LITERAL, 0u - offset};
      if (fault) job.fail(fault);
      if (__syncthreads_or(fault)) return false;

      if (is_last) offsets.store(memory.history, 0);
      for (u32 from = written; from < stop; from += TILE_BYTES) write_tile(from, stop, start, end);
      written = batch_end;
    }
    return true;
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
    u8 bytes[ROWS];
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
      for (u32 row = 0; row < ROWS; ++row) bytes[row] = target[(from + origins[row]) & ~LITERAL];
    }
    __syncthreads();  // the tile may cover literals that it uses

    u8* out = target + from + min(place, stop - from);
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      if ((int)(32 * row) < left) out[32 * row] = bytes[row];
    }
  }
};
