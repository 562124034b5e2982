// Spreads a large stream over many thread blocks, a segment of its output to each.
//
// Most bytes derive from an earlier segment, which may not be made yet. So a segment is executed into
// cells, each a byte or a link to an earlier cell, and a second kernel follows the links. A cell takes
// four bytes, so segments go through a bounded number of them in passes; what earlier passes made is
// read from the target.
//
// A segment's rank is its place in that order: first segments of all streams, then second ones, and so
// on. That keeps few segments of one stream in a pass, and so its chains of links short.

constexpr u32 CELL_LINK = 1u << 31;  // with the index of a cell of a lower rank

struct Segment {
  u32 stream, first_block;
  u32 start, stop;  // offsets in the target
};
static_assert(sizeof(Segment) <= SEGMENT_BYTES);

// The segments from `first_rank` on have their cells one after another.
struct Pass {
  u32* cells;
  u32 first_rank, segment_log;

  __device__ __forceinline__ u32 cell_index(u32 rank, u32 at) const {
    return (rank - first_rank) << segment_log | (at & ((1 << segment_log) - 1));
  }
};

// `lengths` has the number of segments of each stream that is spread.
__device__ __forceinline__ u32 rank_of(u32 spread_number, u32 segment, const u32* lengths,
                                       u32 streams) {
  u32 rank = 0;
  for (u32 other = 0; other < streams; ++other) {
    rank += min(lengths[other], segment + (other < spread_number));
  }
  return rank;
}

// The last block that starts at `at` or before, which is the one that makes that byte.
__device__ __forceinline__ u32 block_at(const Job& job, const Extent* extents, u32 at) {
  u32 low = job.first_block, high = low + job.blocks;
  while (high - low > 1) {
    const u32 middle = low + (high - low) / 2;
    (extents[middle].start <= at ? low : high) = middle;
  }
  return low;
}

struct SegmentCells {
  // One of the two is 0. They are joined only when stored, so that no load waits for another.
  struct Loaded {
    u32 byte, cell;
    __device__ __forceinline__ operator u32() const { return byte | cell; }
  };
  static constexpr bool HOLDS_LITERALS = false;
  u32 start, stop;
  Pass pass;
  u32 rank;
  const u32* ranks;  // of the stream's segments
  const u8* target;
  const u8* literals;  // of the current block
  u32 literals_target, last_literal;

  // Plain literals are read where they lie in the source.
  __device__ __forceinline__ void start_block(const Job& job, const Block& block) {
    const bool coded = block.literals_type >= LiteralsType::COMPRESSED;
    const bool single = block.literals_type == LiteralsType::RLE || !block.literal_count;
    literals = coded ? target + block.literals_target : job.source + block.literals_at;
    if (!block.literal_count) literals = job.source;  // for threads with no byte to make
    literals_target = block.literals_target;
    last_literal = single ? 0 : block.literal_count - 1;
  }

  __device__ __forceinline__ Loaded load(u32 origin) const {
    const u32 at = origin & ~LITERAL;
    const bool is_literal = origin & LITERAL;
    const u32 its_rank = __ldg(ranks + (is_literal ? 0 : at >> pass.segment_log));
    const bool is_made = is_literal || its_rank < pass.first_rank;
    const u8* made = is_literal ? literals + min(at - literals_target, last_literal) : target + at;
    const u32 index = pass.cell_index(its_rank, at);
    Loaded loaded = {0, is_made ? 0 : CELL_LINK | index};
    if (is_made) loaded.byte = *in_global(made);
    if (!is_made && its_rank == rank) loaded.cell = pass.cells[index];
    return loaded;
  }

  __device__ __forceinline__ u32* address(u32 at) const {
    return pass.cells + pass.cell_index(rank, 0) + (at - start);
  }
};

// For a thread block. It reads the sequences of the first block from their start.
__device__ __forceinline__ void execute_segment(const Job& job, const Segment& segment,
                                                const Block* blocks, const Extent* extents,
                                                const Round* rounds, ExecutionMemory& memory,
                                                const SegmentCells& cells) {
  Execution<SegmentCells> execution(job, memory, cells);
  for (u32 i = segment.first_block; execution.written < segment.stop; ++i) {
    __syncthreads();  // the block before may still be storing its offsets
    if (threadIdx.x == 0) memory.batch.history.start(extents[i].offsets);
    execution.written = extents[i].start;
    execution.frame_start = extents[i].frame_start;
    execution.output.start_block(job, blocks[i]);
    if (!execution.run(blocks[i], rounds, blocks[i].literals_target)) return;
  }
}

// For one thread, whose bytes are the `left` from `own` and `out` on that lie in its rows.
//
// It publishes how far it got, as in repeat_offsets.cu. Every link leads to a lower rank, so the loop
// ends without the help of any other thread.
__device__ __forceinline__ void follow_links(volatile u32* cells, u32 own, int left, u8* out) {
  u32 values[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
    values[row] = (int)(32 * row) < left ? cells[own + 32 * row] : 0;
  }
  for (;;) {
    u32 all = 0, next[ROWS];
#pragma unroll
    for (const u32 value : values) all |= value;
    if (!(all & CELL_LINK)) break;
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      next[row] = values[row] & CELL_LINK ? cells[values[row] & ~CELL_LINK] : values[row];
    }
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      if (values[row] & CELL_LINK) cells[own + 32 * row] = values[row] = next[row];
    }
  }
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
    if ((int)(32 * row) < left) out[32 * row] = values[row];
  }
}
