// Lets execution start at any block of a stream: finds where its output lies, and the repeat
// offsets before it. Each block is measured by itself, and one short walk then adds them up.

struct Extent {
  u32 nbytes;
  u32 start, frame_start;  // offsets in the target
  Offsets offsets;         // as measured, those after the block; as placed, those before it
};
static_assert(sizeof(Extent) <= EXTENT_BYTES);

// For a thread block, after a barrier. If the block is invalid, the job gets its status.
__device__ __forceinline__ void measure_block(const Job& job, const Block& block,
                                              const Round* rounds, BatchMemory& memory,
                                              Extent& extent) {
  if (threadIdx.x == 0) memory.history.start(Offsets::unknown());
  BatchReader reader(job, block, rounds, memory);
  u32 literals = 0, nbytes = block.literal_count;
  for (u32 first = 0; first < block.sequence_count; first += THREADS) {
    Batch batch = reader.read(first);
    literals += batch.all_literals;
    nbytes += batch.all_matched;
    if (nbytes > block.most_bytes) batch.fault = Status::BLOCK;
    if (literals > block.literal_count) batch.fault = Status::SEQUENCES;
    if (!reader.accept(batch)) return;
  }
  __syncthreads();
  if (threadIdx.x == 0) extent = {nbytes, 0, 0, memory.history.latest()};
}

struct PlacingMemory {
  Extent extents[THREADS];
  bool opens_frame[THREADS];
};

// For a thread block, with the stream's own blocks and extents. Thread 0 gets the decoded size.
// If the sizes do not fit, the job gets its status.
__device__ __forceinline__ u32 place_blocks(const Job& job, const Block* blocks, Extent* extents,
                                            PlacingMemory& memory) {
  u32 written = 0, frame_start = 0;
  Offsets offsets = {};
  for (u32 first = 0; first < job.blocks; first += THREADS) {
    const u32 index = first + threadIdx.x, count = min(job.blocks - first, THREADS);
    if (threadIdx.x < count) {
      memory.extents[threadIdx.x] = extents[index];
      memory.opens_frame[threadIdx.x] = blocks[index].opens_frame;
    }
    __syncthreads();
    for (u32 i = 0; threadIdx.x == 0 && i < count; ++i) {
      const Extent measured = memory.extents[i];
      if (memory.opens_frame[i]) {
        frame_start = written;
        offsets = Offsets::of_new_frame();
      }
      memory.extents[i] = {measured.nbytes, written, frame_start, offsets};
      written += measured.nbytes;  // the check below fails a block before this can wrap
      offsets = measured.offsets.given(offsets);
    }
    __syncthreads();
    if (threadIdx.x < count) {
      const Block& block = blocks[index];
      const Extent extent = extents[index] = memory.extents[threadIdx.x];
      const u32 end = extent.start + extent.nbytes;
      const bool states_size = block.closes_frame && block.content_size != UNSTATED;
      if (end > block.literals_target + block.literal_count) job.fail(Status::TARGET_TOO_SMALL);
      if (states_size && block.content_size != end - extent.frame_start) {
        job.fail(Status::CONTENT_SIZE);
      }
    }
  }
  return written;
}
