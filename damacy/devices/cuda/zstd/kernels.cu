// The kernels of every call, in the order of their launch.

extern "C" __global__ void zstd_reset(Counters* counters, u64 turn) {
  *counters = {};
  counters->is_second_turn = turn;
}

// Returns the stream's status.
__device__ __forceinline__ int claim_scratch(Job& job, const Survey& survey, Counters* counters,
                                             Block* blocks, u64 max_blocks, u64 max_rounds) {
  job.literals_start = job.target_bytes - survey.literals;
  job.blocks = survey.blocks;
  const bool dense = job.blocks > SPARE_BLOCKS + job.target_bytes / BYTES_PER_BLOCK;
  const u64 rounds = dense ? survey.most_rounds : survey.rounds;
  const u64 first_round = atomicAdd(&counters->rounds, rounds);
  if (first_round + rounds > max_rounds) return Status::SCRATCH_TOO_SMALL;
  job.first_round = first_round;
  if (dense) {
    job.method = Method::DENSE;
    atomicAdd(&counters->dense_streams, (u64)1);
    return Status::OK;
  }
  const u64 first_block = atomicAdd(&counters->blocks, (u64)job.blocks);
  if (first_block + job.blocks > max_blocks) {
    for (u64 i = first_block; i < max_blocks; ++i) blocks[i] = {};
    return Status::SCRATCH_TOO_SMALL;
  }
  job.first_block = first_block;
  return Status::OK;
}

// Checks each stream's headers, claims its scratch, and describes its blocks. A stream has a
// thread, or a warp in a call that spreads; `least_spread_bytes` is 0 in any other.
extern "C" __global__ void __launch_bounds__(PARSE_THREADS)
    zstd_parse(Counters* counters, Job* jobs, Block* blocks, u64 max_blocks, u64 max_rounds,
               u64 streams, const u8* const* sources, const u64* source_bytes,
               const u64* target_bytes, i64* actual_bytes, u8* const* targets, int* statuses,
               u64 least_spread_bytes) {
  const u32 parts = least_spread_bytes ? PARSE_THREADS : 1, part = threadIdx.x % parts;
  const u32 stream = least_spread_bytes ? blockIdx.x : PARSE_THREADS * blockIdx.x + threadIdx.x;
  const bool is_done = stream < streams && counters->is_second_turn &&
                       statuses[stream] != Status::SCRATCH_TOO_SMALL;
  if (is_done) jobs[stream].method = Method::DONE_IN_FIRST_TURN;
  const bool is_due = stream < streams && !is_done;
  const bool fits = is_due && max(source_bytes[stream], target_bytes[stream]) < MAX_STREAM_BYTES;
  Job job = {};
  if (is_due) job = {sources[stream], targets[stream], statuses + stream, actual_bytes + stream};
  if (fits) {
    job.source_bytes = source_bytes[stream];
    job.target_bytes = target_bytes[stream];
  }
  const Survey survey(job, stream, part, parts);
  if (is_due && part == 0) {
    int status = fits ? survey.status : (int)Status::STREAM_TOO_LARGE;
    if (!status) status = claim_scratch(job, survey, counters, blocks, max_blocks, max_rounds);
    const bool is_large = least_spread_bytes && job.target_bytes >= least_spread_bytes;
    if (!status && is_large && job.method == Method::WHOLE) job.method = Method::SPREAD;
    jobs[stream] = job;
    *job.status = status;
    *job.actual_bytes = 0;
  }
  __syncwarp();
  if (is_due && !*job.status && jobs[stream].method != Method::DENSE) {
    survey.describe_own(jobs[stream], blocks);
  }
}

// A warp for each group of blocks. Row 0 of the grid takes their sequences and row 1 their
// literals: both are bound by latency, so they run side by side.
extern "C" __global__ void __launch_bounds__(32)
    zstd_entropy(const Counters* counters, const Job* jobs, Block* blocks, u64 max_blocks,
                 Round* rounds) {
  __shared__ union {
    SequencesMemory sequences[GROUP_BLOCKS];
    LiteralsMemory literals[GROUP_BLOCKS];
  } memory;
  const bool takes_sequences = blockIdx.y == 0;
  const u32 member = takes_sequences ? threadIdx.x : threadIdx.x / HUFFMAN_STREAMS;
  const u64 count = min(counters->blocks, max_blocks);
  for (u64 first = blockIdx.x * GROUP_BLOCKS; first < count; first += gridDim.x * GROUP_BLOCKS) {
    const bool has_block = member < GROUP_BLOCKS && first + member < count;
    Block* block = has_block ? blocks + first + member : nullptr;
    if (takes_sequences) {
      decode_sequences(jobs, block, rounds, memory.sequences[member % GROUP_BLOCKS]);
    } else {
      decode_literals(jobs, block, memory.literals[member % GROUP_BLOCKS]);
    }
  }
}

// A thread block for each stream, from `first` on.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    zstd_execute(const Job* jobs, const Block* blocks, const Round* rounds, u64 first) {
  __shared__ ExecutionMemory memory;
  const Job& job = jobs[first + blockIdx.x];
  if (job.method != Method::WHOLE || has_failed(job)) return;
  WholeStream whole(job, memory);
  for (u32 i = 0; i < job.blocks; ++i) {
    if (!whole.run(blocks[job.first_block + i], rounds)) return;
  }
  whole.report_size();
}

// Streams of very many small blocks go through all stages here, one block at a time.
extern "C" __global__ void __launch_bounds__(THREADS)
    zstd_dense(const Counters* counters, const Job* jobs, u64 streams, Round* rounds) {
  __shared__ ExecutionMemory memory;
  __shared__ SequencesMemory sequences;
  __shared__ LiteralsMemory literals;
  __shared__ Block block;
  if (!counters->dense_streams) return;
  for (u32 stream = blockIdx.x; stream < streams; stream += gridDim.x) {
    const Job& job = jobs[stream];
    if (job.method != Method::DENSE || has_failed(job)) continue;
    Walker walker(job, stream);
    WholeStream whole(job, memory);
    bool sound = true;
    for (u32 i = 0; sound && i < job.blocks; ++i) {
      __syncthreads();
      if (threadIdx.x == 0) {
        walker.advance();
        block = walker.block;
        block.first_round = job.first_round;
      }
      __syncthreads();
      if (threadIdx.x < 32) {
        decode_sequences(jobs, threadIdx.x == 0 ? &block : nullptr, rounds, sequences);
      } else if (threadIdx.x < 64) {
        decode_literals(jobs, threadIdx.x < 32 + HUFFMAN_STREAMS ? &block : nullptr, literals);
      }
      __syncthreads();
      sound = !has_failed(job) && whole.run(block, rounds);
    }
    if (sound) whole.report_size();
  }
}
static_assert(PARSE_THREADS == 32 && THREADS >= 64 && GROUP_BLOCKS * HUFFMAN_STREAMS <= 32);
