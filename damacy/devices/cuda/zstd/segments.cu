// Spreads a large stream over many thread blocks, a segment of its output to each.
//
// Most bytes derive from an earlier segment, which may not be made yet. So a segment is executed
// into cells, each a byte or a link to an earlier byte, and a second kernel follows the links. A
// cell takes four bytes, so segments go through a bounded number of them in passes; what earlier
// passes made is read from the target.
//
// A segment's rank is its place in that order: first segments of all streams, then second ones, and
// so on. That keeps few segments of one stream in a pass, and so its chains of links short.

constexpr u32 CELL_LINK = 1u << 31;  // with an offset in the target, before the cell's segment

struct Segment {
  u32 stream, first_block;
  u32 start, stop;  // offsets in the target
};
static_assert(sizeof(Segment) <= SEGMENT_BYTES);

// The segments from `first_rank` on have their cells one after another.
struct Pass {
  u32* cells;
  u32 first_rank, segment_log;

  __device__ __forceinline__ u32* cell(u32 rank, u32 at) const {
    return cells + ((rank - first_rank) << segment_log | (at & ((1 << segment_log) - 1)));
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
  static constexpr bool HOLDS_LITERALS = false, HAS_LONG_RUNS = false;
  u32 start, stop;
  u32* cells;
  const u8* literals;  // of the current block
  u32 literals_target, last_literal;

  // Plain literals are read where they lie in the source.
  __device__ __forceinline__ void start_block(const Job& job, const Block& block) {
    const bool coded = block.literals_type >= LiteralsType::COMPRESSED;
    const bool single = block.literals_type == LiteralsType::RLE || !block.literal_count;
    literals = coded ? job.target + block.literals_target : job.source + block.literals_at;
    if (!block.literal_count) literals = job.source;  // a row with no byte to make loads one too
    literals_target = block.literals_target;
    last_literal = single ? 0 : block.literal_count - 1;
  }

  __device__ __forceinline__ Loaded load(u32 origin) const {
    const u32 at = origin & ~LITERAL;
    const bool is_literal = origin & LITERAL;
    Loaded loaded = {0, is_literal ? 0 : CELL_LINK | at};
    if (is_literal) loaded.byte = in_global(literals)[min(at - literals_target, last_literal)];
    if (!is_literal && at >= start) loaded.cell = *address(at);
    return loaded;
  }

  __device__ __forceinline__ u32* address(u32 at) const { return cells + (at - start); }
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

// For one thread, whose bytes are the `left` from offset `at` on that lie in its rows. `own` is the
// cell of the first, and `ranks` are those of the stream's segments.
//
// It publishes how far it got, as in repeat_offsets.cu, and a stale cell is true as well. Every
// link leads to an earlier segment, so the loop ends without the help of any other thread.
__device__ __forceinline__ void follow_links(const Pass& pass, const u32* ranks, u32* own,
                                             u8* target, u32 at, int left) {
  u32 values[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) values[row] = (int)(32 * row) < left ? own[32 * row] : 0;
  for (;;) {
    u32 all = 0;
#pragma unroll
    for (const u32 value : values) all |= value;
    if (!(all & CELL_LINK)) break;
    SegmentCells::Loaded loaded[ROWS] = {};
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      const bool is_link = values[row] & CELL_LINK;
      const u32 origin = is_link ? values[row] & ~CELL_LINK : 0;
      const u32 rank = __ldg(ranks + (origin >> pass.segment_log));
      if (is_link && rank < pass.first_rank) loaded[row].byte = __ldca(target + origin);
      if (is_link && rank >= pass.first_rank) loaded[row].cell = __ldca(pass.cell(rank, origin));
    }
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      if (values[row] & CELL_LINK) own[32 * row] = values[row] = loaded[row];
    }
  }
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
    if ((int)(32 * row) < left) (target + at)[32 * row] = values[row];
  }
}
