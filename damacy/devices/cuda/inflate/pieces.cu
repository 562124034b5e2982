// Spreads one stream over many thread blocks, for calls with too few streams to fill the GPU.
//
// A piece starts at a block that was found by searching. It lacks its place in the target and the
// 32 KiB before it, so it is decoded twice: first for its size and its last 32 KiB, in terms of the
// unknown ones; and again when a walk along the chain of pieces has put those in the target.
// A piece joins the chain only if the one before ends on its first bit, so false finds stay out.

struct Piece {
  u64 start, end;  // positions; a start of 0 if none was found
  u32 nbytes;
  u32 next;      // the piece that starts at `end`; NOBODY after the final block; else 0
  u32 offset;    // in the target; NOBODY if it is not in the chain
  u32 checksum;  // its share of that of the chain
};

// How far the pieces of a stream got.
struct Chain {
  u64 end;  // a position; 0 if the header is invalid
  u32 nbytes;
  int status;
  bool has_final_block;
};
static_assert(sizeof(Piece) == PIECE_BYTES && sizeof(Chain) <= CHAIN_BYTES);
static_assert(RING_BYTES == 2 * WINDOW_BYTES);

// A stream with few blocks, or none that the search finds, is sooner decoded once and whole.
__device__ __forceinline__ bool are_enough(const Piece* pieces, u32 count) {
  u32 found = 0;
  for (u32 i = 0; i < count && found < LEAST_PIECES_FOUND; ++i) found += pieces[i].start != 0;
  return found == LEAST_PIECES_FOUND;
}

// Decodes piece `own` of `count`, up to the start of a later one.
__device__ __forceinline__ void measure_piece(const Job& job, Piece* pieces, u32 own, u32 count,
                                              u16* ring, BlockMemory& memory) {
  for (u32 i = threadIdx.x; i < WINDOW_BYTES; i += THREADS) ring[i] = WindowOutput::UNKNOWN + i;
  BlockDecoder<WindowOutput> decoder = {job.source, job.span_bits(), memory,
                                        {ring, job.capacity, 0}, pieces[own].start};
  u32 next = own + 1;
  do {
    if (decoder.decode_block()) return;
    while (next < count && pieces[next].start < decoder.position) ++next;
  } while (!decoder.was_final && (next == count || pieces[next].start != decoder.position));
  if (threadIdx.x) return;
  pieces[own].end = decoder.position;
  pieces[own].nbytes = decoder.output.written;
  pieces[own].next = decoder.was_final ? NOBODY : next;
}

// Puts the end of a piece in the target, where that of the one before already is.
__device__ __forceinline__ void place_window(const u16* ring, u8* target, u32 offset, u32 nbytes) {
  constexpr u32 ROWS = 32;
#pragma unroll 1
  for (u32 first = WindowOutput::first_kept(nbytes) + threadIdx.x; first < nbytes;
       first += ROWS * THREADS) {
    u32 cells[ROWS];  // all loads first, so that they overlap
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      cells[row] = __ldg(ring + (first + row * THREADS) % WINDOW_BYTES);
    }
#pragma unroll
    for (u32& cell : cells) {
      // A byte from before the target is a fault, which the second decoding reports.
      const u32 origin = offset - WINDOW_BYTES + (cell - WindowOutput::UNKNOWN);
      if (cell >= WindowOutput::UNKNOWN && origin < offset) cell = target[origin];
    }
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
      if (first + row * THREADS < nbytes) target[offset + first + row * THREADS] = cells[row];
    }
  }
}

// The chain stops before a piece that was not measured to its end. If that is for a fault, whoever
// goes on from there meets it too, and names it.
__device__ __forceinline__ Chain link_pieces(Piece* pieces, const u16* rings, u8* target,
                                             u32 capacity) {
  Chain chain = {pieces[0].start};
  for (u32 number = 0; !chain.has_final_block;) {
    Piece& piece = pieces[number];
    if (!piece.next || piece.nbytes > capacity - chain.nbytes) break;
    if (threadIdx.x == 0) piece.offset = chain.nbytes;
    place_window(rings + (u64)number * WINDOW_BYTES, target, chain.nbytes, piece.nbytes);
    __syncthreads();
    chain = {piece.end, chain.nbytes + piece.nbytes, Status::OK, piece.next == NOBODY};
    number = piece.next;
  }
  return chain;
}
