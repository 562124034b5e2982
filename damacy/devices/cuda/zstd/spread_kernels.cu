// The further kernels of a call that spreads streams, in the order of their launch.

// A thread block for each block.
extern "C" __global__ void __launch_bounds__(THREADS)
    zstd_measure(const Counters* counters, const Job* jobs, const Block* blocks, u64 max_blocks,
                 Extent* extents, const Round* rounds) {
  __shared__ BatchMemory memory;
  const u64 count = min(counters->blocks, max_blocks);
  for (u64 i = blockIdx.x; i < count; i += gridDim.x) {
    const Job& job = jobs[blocks[i].stream];
    if (job.method != Method::SPREAD || has_failed(job)) continue;
    measure_block(job, blocks[i], rounds, memory, extents[i]);
  }
}

// A thread block for each stream: places its blocks, and claims its segments.
extern "C" __global__ void __launch_bounds__(THREADS)
    zstd_place(Counters* counters, Job* jobs, const Block* blocks, Extent* extents, u32* lengths,
               u64 max_segments, u64 segment_log) {
  __shared__ PlacingMemory memory;
  Job& job = jobs[blockIdx.x];
  if (job.method != Method::SPREAD || has_failed(job)) return;
  const u32 nbytes = place_blocks(job, blocks + job.first_block, extents + job.first_block, memory);
  __syncthreads();
  if (has_failed(job) || threadIdx.x) return;
  const u64 length = divide_up(nbytes, 1 << segment_log);
  const u64 first_segment = atomicAdd(&counters->claimed_segments, length);
  if (first_segment + length > max_segments) return job.fail(Status::SCRATCH_TOO_SMALL);
  atomicAdd(&counters->segments, length);
  job.first_segment = first_segment;
  job.spread_number = atomicAdd(&counters->spread_streams, (u64)1);
  lengths[job.spread_number] = length;
  *job.actual_bytes = nbytes;
}

// A thread block for each stream: describes its segments. `segments` is in the order of their
// ranks.
extern "C" __global__ void __launch_bounds__(THREADS)
    zstd_rank(const Counters* counters, const Job* jobs, const Extent* extents, const u32* lengths,
              Segment* segments, u32* ranks, u64 segment_log) {
  const Job& job = jobs[blockIdx.x];
  if (job.method != Method::SPREAD || *job.status) return;
  for (u32 i = threadIdx.x; i < lengths[job.spread_number]; i += THREADS) {
    const u32 rank = rank_of(job.spread_number, i, lengths, counters->spread_streams);
    const u32 start = i << segment_log;
    const u32 stop = min((i + 1) << segment_log, (u32)*job.actual_bytes);
    ranks[job.first_segment + i] = rank;
    segments[rank] = {blockIdx.x, block_at(job, extents, start), start, stop};
  }
}

// A thread block for each segment of a pass.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    zstd_link(const Counters* counters, const Job* jobs, const Segment* segments, u32* cells,
              u64 first_rank, u64 segment_log, const Block* blocks, const Extent* extents,
              const Round* rounds) {
  __shared__ ExecutionMemory memory;
  const u32 rank = first_rank + blockIdx.x;
  if (rank >= counters->segments) return;
  const Segment segment = segments[rank];
  const Job& job = jobs[segment.stream];
  if (has_failed(job)) return;
  const Pass pass = {cells, (u32)first_rank, (u32)segment_log};
  execute_segment(job, segment, blocks, extents, rounds, memory,
                  {segment.start, segment.stop, pass.cell(rank, 0)});
}

// A thread block for each tile of a pass, and a row of the grid for each segment. The cells of a
// stream that has failed may be unwritten, but links never leave their stream.
extern "C" __global__ void __launch_bounds__(THREADS)
    zstd_resolve(const Counters* counters, const Job* jobs, const Segment* segments, u32* cells,
                 u64 first_rank, u64 segment_log, const u32* ranks) {
  const u32 rank = first_rank + blockIdx.y;
  if (rank >= counters->segments) return;
  const Segment segment = segments[rank];
  const Job& job = jobs[segment.stream];
  const u32 place = blockIdx.x * TILE_BYTES + threadIdx.x / 32 * WARP_BYTES + threadIdx.x % 32;
  const int left = (int)(segment.stop - segment.start - place);
  if (left <= 0 || *job.status) return;
  const Pass pass = {cells, (u32)first_rank, (u32)segment_log};
  follow_links(pass, ranks + job.first_segment, pass.cell(rank, place), in_global(job.target),
               segment.start + place, left);
}

// A thread block for each block that a checksum follows.
extern "C" __global__ void __launch_bounds__(THREADS)
    zstd_verify(const Counters* counters, const Job* jobs, const Block* blocks, u64 max_blocks,
                const Extent* extents) {
  __shared__ ChecksumMemory memory;
  const u64 count = min(counters->blocks, max_blocks);
  for (u64 i = blockIdx.x; i < count; i += gridDim.x) {
    const Job& job = jobs[blocks[i].stream];
    if (!blocks[i].checksum_at || job.method != Method::SPREAD || has_failed(job)) continue;
    const Extent& extent = extents[i];
    const u32 nbytes = extent.start + extent.nbytes - extent.frame_start;
    const bool differs = checksum_differs(job.target + extent.frame_start, nbytes,
                                          job.source + blocks[i].checksum_at, memory);
    if (differs && threadIdx.x == 0) job.fail(Status::CHECKSUM);
  }
}
