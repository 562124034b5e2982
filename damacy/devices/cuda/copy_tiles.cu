// Writes the output of a batch of sequences, each some literals and a match, by one thread block.
//
// It is made in tiles, where threads take bytes and not sequences. So long and short copies cost
// the same for each byte, and loads and stores are coalesced. A byte's origin is a literal or an
// earlier byte. Origins in the tile are followed, twice as far each time, until all lie before it.

constexpr u32 WARP_BYTES = 32 * ROWS, TILE_BYTES = WARPS * WARP_BYTES;
constexpr u32 LITERAL = 1u << 31;  // marks an origin
static_assert(ROWS <= 32);

__device__ __forceinline__ u32 divide_up(u32 value, u32 by) { return (value + by - 1) / by; }

// A pointer that was read from memory would otherwise be taken to alias shared memory.
template <typename T>
__device__ __forceinline__ T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// To the offset of a byte of a sequence, add one of the steps to get its origin.
struct alignas(16) Copy {
  u32 match_start, literal_step, match_step;
};

// `Other` is what the decoder keeps in place of the origins, between tiles.
template <typename Other = u32>
struct TileMemory {
  Copy copies[THREADS];  // one for each thread's sequence; only the last ones may be empty
  union {
    volatile u32 origins[TILE_BYTES];
    Other other;
  };
  alignas(16) u32 starts[WARPS][ROWS];  // a bit for each byte of the tile that starts a sequence
  u32 first_sequence[WARPS];            // that of each warp's first byte

  // Before the first tile, with a barrier in between.
  __device__ __forceinline__ void clear_starts() {
    if (threadIdx.x % 32 < ROWS) starts[threadIdx.x / 32][threadIdx.x % 32] = 0;
  }

  // This thread's sequence makes the bytes from `start` to `end`.
  __device__ __forceinline__ void mark_sequence(u32 from, u32 start, u32 end) {
    if (start == end || end <= from || start >= from + TILE_BYTES) return;
    const u32 place = max(start, from) - from, last = min(end - from, TILE_BYTES) - 1;
    if (place % WARP_BYTES) {
      atomicOr(&starts[place / WARP_BYTES][place / 32 % ROWS], 1u << place % 32);
    }
#pragma unroll 1
    for (u32 warp = divide_up(place, WARP_BYTES); warp <= last / WARP_BYTES; ++warp) {
      first_sequence[warp] = threadIdx.x;
    }
  }
};

// Writes the tile at `from`, up to `stop`. This thread's sequence spans `start` to `end`.
//
// `output.load` gives what lies at an origin, to be stored at the `address` of an offset. It is
// also given the literal origin of `from`, for rows with no byte to make.
template <typename Output, typename Other>
__device__ __forceinline__ void write_tile(const Output& output, TileMemory<Other>& memory,
                                           u32 from, u32 stop, u32 start, u32 end) {
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, place = warp * WARP_BYTES + lane;
  const int left = (int)(stop - from - place);  // this thread has the rows below left / 32
  memory.mark_sequence(from, start, end);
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
      origins[row] = place + 32 * row + step;
      // Else a run of one byte would be followed a whole tile back.
      if (Output::HAS_LONG_RUNS && step == ~0u) origins[row] = copy.match_start - 1 - from;
      if ((int)(32 * row) >= left) origins[row] = LITERAL;
    }
    publish();
  }
  __syncthreads();

  memory.clear_starts();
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
