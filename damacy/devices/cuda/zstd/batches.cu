// A thread block reads the sequences of a block in batches, one sequence to a thread.

static_assert((THREADS + 1) * MAX_SEQUENCE_BITS <= POSITION_MASK);

struct BatchMemory {
  u32 literal_sums[WARPS], match_sums[WARPS];
  int position;  // in the bitstream, after the batch
  OffsetHistory history;
};

// One thread's view. A thread past the block's last sequence has an empty one.
struct Batch {
  bool is_real, is_last;
  u32 literals_length, match_length;
  int offset;
  u32 literals, matched;          // bytes in the batch, up to and with this sequence
  u32 all_literals, all_matched;  // bytes in the batch
  int fault;
};

// All threads call `read` and then `accept` for each batch in turn. Both hold a barrier.
struct BatchReader {
  const Job& job;
  BatchMemory& memory;
  const u32* const records;
  const u32 count;
  const Bitstream stream;
  int position;
  u32 record;
  RepeatOffsets offsets;

  __device__ __forceinline__ BatchReader(const Job& job, const Block& block, const Round* rounds,
                                         BatchMemory& memory)
      : job(job),
        memory(memory),
        records((const u32*)(rounds + block.first_round)),
        count(block.sequence_count),
        stream(job, count ? block.bitstream_at : block.end, block.end),
        position(stream.top),
        record(threadIdx.x < count ? records[threadIdx.x] : 0) {}

  __device__ __forceinline__ Batch read(u32 first) {
    const u32 index = first + threadIdx.x;
    Batch batch = {};
    batch.is_real = index < count;
    batch.is_last = batch.is_real && (index + 1 == count || threadIdx.x + 1 == THREADS);
    offsets = {};
    if (batch.is_real) {
      const Sequence sequence = read_sequence(stream, record, position);
      if (index + THREADS < count) record = records[index + THREADS];
      const int unread = sequence.end - stream.bottom;
      if (index + 1 == count ? unread != 0 : unread < 0) batch.fault = Status::SEQUENCES;
      if (batch.is_last) memory.position = sequence.end;
      offsets.state(sequence, memory.history);
      batch.literals_length = sequence.literals_length;
      batch.match_length = sequence.match_length;
    }
    batch.literals = warp_prefix_sum(batch.literals_length);
    batch.matched = warp_prefix_sum(batch.match_length);
    if (threadIdx.x % 32 == 31) {
      memory.literal_sums[threadIdx.x / 32] = batch.literals;
      memory.match_sums[threadIdx.x / 32] = batch.matched;
    }
    __syncthreads();

    position = memory.position;
    batch.all_literals = add_earlier_warps(memory.literal_sums, batch.literals);
    batch.all_matched = add_earlier_warps(memory.match_sums, batch.matched);
    batch.offset = offsets.resolve(memory.history);
    if (batch.is_real && batch.offset <= 0) batch.fault = Status::OFFSET;
    return batch;
  }

  // False if any thread's batch has a fault, and then the job has its status.
  __device__ __forceinline__ bool accept(const Batch& batch) {
    if (batch.fault) job.fail(batch.fault);
    if (__syncthreads_or(batch.fault)) return false;
    if (batch.is_last) offsets.store(memory.history, 0);
    return true;
  }
};
