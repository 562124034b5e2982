// The kernels, in the order of their launch. A call with many streams runs only the last.
// In the others, a stream has a row of the grid, and a piece a column.

#define COLUMNS \
  const u8 *const *sources, const u64 *source_bytes, u8 *const *targets, const u64 *target_bytes
#define DECODER_BOUNDS __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)

union DecoderMemory {
  BlockMemory blocks;
  ChecksumMemory checksum;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    inflate_search(COLUMNS, u64 is_gzip, Piece* pieces) {
  __shared__ SearchMemory memory;
  const Job job(blockIdx.y, sources, source_bytes, targets, target_bytes);
  const u32 share = job.source.nbytes / gridDim.x, start = blockIdx.x * share;
  u64 position = 0;
  if (!job.is_too_large) {
    position = blockIdx.x ? search_block(job.source, start, start + share, memory)
                          : 8ull * after_header(is_gzip, job.source, 0);
  }
  if (threadIdx.x) return;
  pieces[blockIdx.y * gridDim.x + blockIdx.x] = {position, 0, 0, 0, NOBODY, 0};
}

extern "C" __global__ void DECODER_BOUNDS inflate_measure(COLUMNS, Piece* pieces, u16* rings) {
  __shared__ BlockMemory memory;
  const Job job(blockIdx.y, sources, source_bytes, targets, target_bytes);
  const u32 first = blockIdx.y * gridDim.x;
  if (!pieces[first + blockIdx.x].start || !are_enough(pieces + first, gridDim.x)) return;
  u16* ring = rings + (u64)(first + blockIdx.x) * WINDOW_BYTES;
  measure_piece(job, pieces + first, blockIdx.x, gridDim.x, ring, memory);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    inflate_link(COLUMNS, Piece* pieces, const u16* rings, Chain* chains, u64 pieces_each) {
  const Job job(blockIdx.y, sources, source_bytes, targets, target_bytes);
  const u64 first = blockIdx.y * pieces_each;
  const Chain chain =
      link_pieces(pieces + first, rings + first * WINDOW_BYTES, job.target, job.capacity);
  if (threadIdx.x == 0) chains[blockIdx.y] = chain;
}

// A piece writes its last 32 KiB again while the next one reads them, but with the same bytes.
extern "C" __global__ void DECODER_BOUNDS
    inflate_pieces(COLUMNS, u64 is_gzip, Piece* pieces, Chain* chains) {
  __shared__ DecoderMemory memory;
  const Job job(blockIdx.y, sources, source_bytes, targets, target_bytes);
  Piece& piece = pieces[blockIdx.y * gridDim.x + blockIdx.x];
  Chain& chain = chains[blockIdx.y];
  if (piece.offset == NOBODY) return;
  const ByteOutput output = {job.target, piece.offset + piece.nbytes, piece.offset, 0};
  BlockDecoder<ByteOutput> decoder = {job.source, job.span_bits(), memory.blocks, output,
                                      piece.start};
  while (decoder.position < piece.end) {
    if (const int status = decoder.decode_block()) {
      if (threadIdx.x == 0) atomicMax(&chain.status, status);
      return;
    }
  }
  const Checksum checksum = {is_gzip != 0, memory.checksum};
  const u32 state = checksum.of(job.target + piece.offset, piece.nbytes);
  if (threadIdx.x == 0) piece.checksum = checksum.moved(state, chain.nbytes - output.capacity);
}

// Decodes all members, but for what pieces have done of the first. Returns a Status.
__device__ __forceinline__ int decode_members(BlockDecoder<ByteOutput>& decoder, bool is_gzip,
                                              const Checksum& checksum, u32 state) {
  const Source& source = decoder.source;
  ByteOutput& output = decoder.output;
  for (;;) {
    if (!decoder.position) return Status::HEADER;
    const u32 start = output.written;
    while (!decoder.was_final) {
      if (const int status = decoder.decode_block()) return status;
    }
    const u32 nbytes = output.written - start;
    state = checksum.plus(checksum.moved(state, nbytes), checksum.of(output.bytes + start, nbytes));
    u32 at = (decoder.position + 7) / 8;
    const int status = check_trailer(is_gzip, source, at, checksum.stored(state),
                                     output.written - output.member_start);
    if (status || !has_next_member(is_gzip, source, at)) return status;
    decoder.position = 8ull * after_gzip_header(source, at);
    decoder.was_final = false;
    output.member_start = output.written;
    state = checksum.first_state();
  }
}

// A thread block for each stream. It goes on where the stream's pieces, if it has any, ended.
extern "C" __global__ void DECODER_BOUNDS
    inflate_streams(COLUMNS, u64 is_gzip, const Piece* pieces, const Chain* chains, u64 pieces_each,
                    i64* actual_bytes, int* statuses) {
  __shared__ DecoderMemory memory;
  const u32 stream = blockIdx.x;
  const Job job(stream, sources, source_bytes, targets, target_bytes);
  const Checksum checksum = {is_gzip != 0, memory.checksum};
  Chain chain = {};
  u32 state = checksum.first_state();
  if (job.is_too_large) {
    chain.status = Status::STREAM_TOO_LARGE;
  } else if (pieces_each) {
    chain = chains[stream];
    u32 share = 0;
    for (u32 i = threadIdx.x; i < pieces_each; i += THREADS) {
      share = checksum.plus(share, pieces[stream * pieces_each + i].checksum);
    }
    state = checksum.plus(checksum.moved(state, chain.nbytes), checksum.total(share));
  } else {
    chain.end = 8ull * after_header(is_gzip, job.source, 0);
  }
  const ByteOutput output = {job.target, job.capacity, chain.nbytes, 0};
  BlockDecoder<ByteOutput> decoder = {job.source, job.span_bits(), memory.blocks, output, chain.end,
                                      chain.has_final_block};
  const int status =
      chain.status ? chain.status : decode_members(decoder, is_gzip, checksum, state);
  if (threadIdx.x) return;
  statuses[stream] = status;
  actual_bytes[stream] = status ? 0 : decoder.output.written;
}
