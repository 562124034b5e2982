// Turns a round's symbols into bytes, a tile at a time. A tile has a 16-bit cell for each byte.
//
//   1. Each thread reads its span once more, and marks the first cell of each symbol: with LITERAL
//      and a byte, or with MATCH and one less than a distance.
//   2. Threads now take cells and not symbols, so long and short matches cost the same for each
//      byte. A cell of a match gets its byte if that lies before the tile, and else its origin: the
//      number of the cell that it repeats.
//   3. Origins are followed until all cells are LITERAL or above, and the tile is stored.

constexpr u32 GROUP_CELLS = 8;               // that a thread takes at once
constexpr u32 ROW_CELLS = 32 * GROUP_CELLS;  // that a warp takes; a match is marked anew in each
static_assert(TILE_CELLS <= LITERAL && TILE_CELLS % ROW_CELLS == 0);

union Tile {
  uint4 groups[TILE_CELLS / GROUP_CELLS];
  volatile u32 pairs[TILE_CELLS / 2];
  volatile u16 cells[TILE_CELLS];
};

struct CellGroup {
  u32 cells[GROUP_CELLS];

  __device__ __forceinline__ explicit CellGroup(uint4 packed) {
    const u32 pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (u32 i = 0; i < GROUP_CELLS; ++i) cells[i] = pairs[i / 2] >> i % 2 * 16 & 0xFFFF;
  }
  __device__ __forceinline__ u32 pair(u32 i) const { return cells[2 * i] | cells[2 * i + 1] << 16; }
  __device__ __forceinline__ uint4 packed() const { return {pair(0), pair(1), pair(2), pair(3)}; }

  // An origin before the tile is negative.
  __device__ __forceinline__ int least() const {
    int least = cells[0];
#pragma unroll
    for (const int cell : cells) least = min(least, cell);
    return least;
  }
};

// Step 1, for one thread. It goes on in the next tile where it stopped in this one.
struct Marker {
  SymbolReader symbols;
  u32 left = 0;    // the cells of its last symbol that the tile had no room for
  u32 length = 1;  // of the next symbol

  __device__ __forceinline__ void mark(Tile& tile, u32 at, u32 stop) {
    const auto take_cells = [&](u32 count) {
      const u32 next_row = (at | (ROW_CELLS - 1)) + 1, end = min(at + count, stop);
      tile.cells[at] = symbols.value;
      if (next_row < end) tile.cells[next_row] = symbols.value;
      if (next_row + ROW_CELLS < end) tile.cells[next_row + ROW_CELLS] = symbols.value;
      at += count;
    };
    if (left) take_cells(left);
    while (at < stop) {
      symbols.next();
      take_cells(symbols.after_length ? 0 : length);  // a length's distance writes over it
      length = symbols.after_length ? symbols.value + 1 : 1;
    }
    left = at - stop;
  }
};

// The last mark before this lane's cells, below the number of its cell.
__device__ __forceinline__ u32 mark_before(const CellGroup& group, u32 first) {
  u32 last = 0;
#pragma unroll
  for (u32 i = 0; i < GROUP_CELLS; ++i) {
    if (group.cells[i]) last = (first + i) << 16 | group.cells[i];
  }
  const u32 earlier = low_bits(__ballot_sync(ALL_LANES, last != 0), lane());
  const u32 found = __shfl_sync(ALL_LANES, last, (31 - __clz(earlier)) & 31);
  return earlier ? found : LITERAL;
}

// Step 2, for the cells from `head` to `stop`. False if one reaches back too far.
template <typename Output>
__device__ __forceinline__ bool find_origins(Tile& tile, int head, u32 stop, const Output& output) {
  const int oldest = head - (int)output.history();
  bool is_sound = true;
  for (u32 row = warp() * ROW_CELLS; row < stop; row += WARPS * ROW_CELLS) {
    const int first = row + lane() * GROUP_CELLS;
    CellGroup group(tile.groups[first / GROUP_CELLS]);
    const u32 before = mark_before(group, first);
    // A match that overlaps itself repeats what lies before its mark, which keeps the chains short.
    u32 mark = before & 0xFFFF;
    int start = before >> 16, back = mark % MATCH + 1;
    int origin = start - back + (u32)(first - start) % back;
#pragma unroll
    for (int i = 0; i < GROUP_CELLS; ++i) {
      if (group.cells[i]) {
        mark = group.cells[i];
        origin = start = first + i;
        back = mark % MATCH + 1;
      }
      if (origin == start) origin -= back;
      group.cells[i] = mark >= MATCH ? origin : mark;
      ++origin;
    }
    const int least = group.least();
    is_sound &= least >= oldest;
    if (least < head && is_sound) {
      u32 earlier[GROUP_CELLS];  // all loads first, so that they overlap
#pragma unroll
      for (u32 i = 0; i < GROUP_CELLS; ++i) {
        const int cell = group.cells[i];
        earlier[i] = output.earlier((cell < head ? cell : least) - head);
      }
#pragma unroll
      for (u32 i = 0; i < GROUP_CELLS; ++i) {
        if ((int)group.cells[i] < head) group.cells[i] = earlier[i];
      }
    }
    tile.groups[first / GROUP_CELLS] = group.packed();
  }
  return is_sound;
}

// Step 3. Threads race on purpose: whatever a cell holds leads to the same byte, by lower cells.
template <typename Output>
__device__ __forceinline__ void store_tile(Tile& tile, u32 head, u32 stop, const Output& output) {
  for (u32 first = threadIdx.x * GROUP_CELLS; first < stop; first += THREADS * GROUP_CELLS) {
    CellGroup group(tile.groups[first / GROUP_CELLS]);
    while (group.least() < (int)LITERAL) {
#pragma unroll
      for (u32& cell : group.cells) {
        if (cell < LITERAL) cell = tile.cells[cell];
      }
#pragma unroll
      for (u32 i = 0; i < GROUP_CELLS / 2; ++i) tile.pairs[first / 2 + i] = group.pair(i);
    }
    if (first >= head && first + GROUP_CELLS <= stop) {
      output.store_group(first - head, group);
      continue;
    }
#pragma unroll
    for (u32 i = 0; i < GROUP_CELLS; ++i) {
      if (first + i >= head && first + i < stop) output.store(first + i - head, group.cells[i]);
    }
  }
}

// All threads append a round's bytes to the output. False if a match reaches back too far.
template <typename Output>
__device__ __forceinline__ bool write_round(const Round& round, Marker marker, Tile& tile,
                                            Output& output) {
  const u32 own_start = round.sums.before, own_end = own_start + round.bytes;
  for (u32 done = 0; done < round.sums.all;) {
    // Cells before `head` stay unused, so that groups are aligned in the output.
    const u32 head = output.skew(), count = min(round.sums.all - done, TILE_CELLS - head);
    const u32 stop = head + count, rows = (stop + ROW_CELLS - 1) / ROW_CELLS;
    const auto cell_of = [&](u32 byte) { return head + min(max(byte, done) - done, count); };
    __syncthreads();
    for (u32 group = threadIdx.x; group < 32 * rows; group += THREADS) tile.groups[group] = {};
    __syncthreads();
    marker.mark(tile, cell_of(own_start), cell_of(own_end));
    __syncthreads();
    if (__syncthreads_or(!find_origins(tile, head, stop, output))) return false;
    store_tile(tile, head, stop, output);
    done += count, output.written += count;
  }
  return true;
}
