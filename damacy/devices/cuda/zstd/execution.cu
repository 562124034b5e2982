// Sequence execution (RFC 8878, 3.1.1.4) by one thread block, a batch at a time.

struct ExecutionMemory {
  TileMemory<ChecksumMemory> tiles;
  BatchMemory batch;
};

// All threads hold the same values, and take the same way through every method.
//
// The `Output` is a whole stream's bytes (whole_streams.cu) or a segment's cells (segments.cu). It
// takes the offsets from its `start` to its `stop`.
template <typename Output>
struct Execution {
  const Job& job;
  ExecutionMemory& memory;
  Output output;
  u32 written = 0, frame_start = 0;

  __device__ __forceinline__ Execution(const Job& job, ExecutionMemory& memory, Output output)
      : job(job), memory(memory), output(output) {
    memory.tiles.clear_starts();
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
      memory.tiles.copies[threadIdx.x] = {literals_stop, literal_step + LITERAL, 0u - batch.offset};
      if (!reader.accept(batch)) return false;

      stop = min(stop, output.stop);
      for (u32 from = max(written, output.start); from < stop; from += TILE_BYTES) {
        write_tile(output, memory.tiles, from, stop, start, end);
      }
      written = batch_end;
    }
    return true;
  }

  __device__ __forceinline__ bool fail(int reason) const {
    if (threadIdx.x == 0) job.fail(reason);
    return false;
  }
};
