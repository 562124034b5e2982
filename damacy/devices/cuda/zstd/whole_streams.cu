// One thread block executes a whole stream, block after block, straight into its target.

struct TargetBytes {
  using Loaded = u8;
  static constexpr bool HOLDS_LITERALS = true, HAS_LONG_RUNS = false;
  static constexpr u32 start = 0, stop = ~0u;
  u8* target;

  __device__ __forceinline__ u8 load(u32 origin) const { return target[origin & ~LITERAL]; }
  __device__ __forceinline__ u8* address(u32 at) const { return target + at; }
};

struct WholeStream : Execution<TargetBytes> {
  __device__ __forceinline__ WholeStream(const Job& job, ExecutionMemory& memory)
      : Execution(job, memory, {in_global(job.target)}) {}

  // False if the block is invalid, and then the job has its status.
  __device__ __forceinline__ bool run(const Block& block, const Round* rounds) {
    if (block.opens_frame) {
      frame_start = written;
      if (threadIdx.x == 0) memory.batch.history.start(Offsets::of_new_frame());
    }
    u32 literals_at = block.literals_target;
    if (block.literals_type < LiteralsType::COMPRESSED) {
      if (!block.sequence_count) literals_at = written;
      copy_plain_literals(block, output.address(literals_at));
    }
    const u32 block_start = written;
    if (!Execution::run(block, rounds, literals_at)) return false;
    if (written - block_start > block.most_bytes) return fail(Status::BLOCK);
    return !block.closes_frame || close_frame(block);
  }

  __device__ __forceinline__ void report_size() const {
    if (threadIdx.x == 0) *job.actual_bytes = written;
  }

 private:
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
    const bool differs =
        block.checksum_at && checksum_differs(output.address(frame_start), size,
                                              job.source + block.checksum_at, memory.tiles.other);
    return !differs || fail(Status::CHECKSUM);
  }
};
