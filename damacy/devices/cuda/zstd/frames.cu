// Frame, block and section headers (RFC 8878, 3.1). One thread walks a stream's blocks in order.

constexpr u32 MAGIC = 0xFD2FB528, SKIPPABLE_MAGIC = 0x184D2A50, MAX_WINDOW_LOG = 31;

namespace BlockType { enum { RAW, RLE, COMPRESSED }; }

__device__ __forceinline__ u32 mode_of(u32 modes, u32 kind) { return modes >> (6 - 2 * kind) & 3; }

struct Walker {
  const u8* source;
  u32 at = 0, source_end, target_bytes;
  int status = Status::OK;
  bool has_checksum = false;  // the current frame
  u64 content_bytes = 0;
  Block block = {};  // keeps what later blocks of the frame may refer to

  __device__ __forceinline__ Walker(const Job& job, u32 stream)
      : source(job.source), source_end(job.source_bytes), target_bytes(job.target_bytes) {
    block.stream = stream;
    block.closes_frame = true;
    block.literals_target = job.literals_start;
    block.first_round = job.first_round;
  }

  // Moves `block` on. False at the end of the stream, or with `status` set.
  __device__ __forceinline__ bool advance() {
    block.literals_target += block.literal_count;
    block.first_round += divide_up(block.sequence_count, ROUND_SEQUENCES);
    block.opens_frame = block.closes_frame;
    return (!block.opens_frame || read_frame_header()) && read_block();
  }

 private:
  __device__ __forceinline__ bool fail(int reason) {
    status = reason;
    return false;
  }

  __device__ __forceinline__ u64 take(u32 nbytes) {
    at += nbytes;
    return little_endian(source + at - nbytes, nbytes);
  }

  __device__ __forceinline__ bool read_frame_header() {
    for (;;) {
      if (at && at == source_end) return false;
      if (source_end - at < 8) return fail(Status::FRAME);
      const u32 magic = take(4);
      if (magic == MAGIC) break;
      if ((magic & ~15u) != SKIPPABLE_MAGIC) return fail(Status::FRAME);
      const u32 skipped = take(4);
      if (skipped > source_end - at) return fail(Status::FRAME);
      at += skipped;
    }
    const u32 descriptor = take(1), single_segment = descriptor >> 5 & 1;
    const u32 id_bytes = (1 << (descriptor & 3)) >> 1;
    const u32 size_bytes = descriptor >> 6 ? 1 << (descriptor >> 6) : single_segment;
    const u32 window = take(!single_segment), window_log = 10 + (window >> 3);
    if (window_log > MAX_WINDOW_LOG) return fail(Status::FRAME);
    if (descriptor & 8 || id_bytes + size_bytes > source_end - at) return fail(Status::FRAME);
    if (take(id_bytes)) return fail(Status::DICTIONARY);
    const u64 size = take(size_bytes) + (size_bytes == 2 ? 256 : 0);
    if (size > target_bytes - content_bytes) return fail(Status::TARGET_TOO_SMALL);
    content_bytes += size;
    has_checksum = descriptor & 4;
    block.content_size = size_bytes ? size : UNSTATED;
    // The window matters for nothing else, since the whole frame stays within reach.
    const u32 window_bytes = single_segment ? (u32)size : (8 + (window & 7)) << (window_log - 3);
    block.most_bytes = min(window_bytes, MAX_BLOCK_BYTES);
    block.tree_at = 0;
    for (u32& modes_at : block.table_modes_at) modes_at = 0;
    return true;
  }

  __device__ __forceinline__ bool read_block() {
    if (source_end - at < 3) return fail(Status::BLOCK);
    const u32 header = take(3), type = header >> 1 & 3, size = header >> 3;
    const u32 stored = type == BlockType::RLE ? 1 : size;
    block.closes_frame = header & 1;
    const u32 trailer = block.closes_frame && has_checksum ? 4 : 0;
    if (type > BlockType::COMPRESSED || size > block.most_bytes) return fail(Status::BLOCK);
    if (stored + trailer > source_end - at) return fail(Status::BLOCK);
    block.end = at + stored;
    if (block.end < source_end) prefetch(source + block.end);  // the next block's header
    block.checksum_at = trailer ? block.end : 0;
    block.sequence_count = 0;
    if (type == BlockType::COMPRESSED) {
      if (!read_literals_header()) return fail(Status::LITERALS);
      if (!read_sequences_header()) return fail(Status::SEQUENCES);
    } else {
      block.literals_type = type == BlockType::RLE ? LiteralsType::RLE : LiteralsType::RAW;
      block.literals_at = at;
      block.literal_count = size;
    }
    at = block.end + trailer;
    return true;
  }

  __device__ __forceinline__ bool read_literals_header() {
    if (at == block.end) return false;
    const u32 first = __ldg(source + at), type = first & 3, format = first >> 2 & 3;
    const bool coded = type >= LiteralsType::COMPRESSED;
    const u32 header_bytes = coded ? max(3u, format + 2) : format & 1 ? 2 + format / 2 : 1;
    if (header_bytes > block.end - at) return false;
    const u64 sizes = take(header_bytes) >> (header_bytes == 1 ? 3 : 4);
    const u32 width = 4 * header_bytes - 2;
    block.literal_count = coded ? sizes & ((1 << width) - 1) : sizes;
    const u32 stored = coded ? sizes >> width : type == LiteralsType::RLE ? 1 : sizes;
    if (stored > block.end - at || block.literal_count > block.most_bytes) return false;
    if (type == LiteralsType::COMPRESSED) block.tree_at = at;
    block.literals_type = type;
    block.four_streams = format != 0;
    block.literals_at = at;
    block.literals_end = at += stored;
    return !coded || (block.tree_at && stored);
  }

  __device__ __forceinline__ bool read_sequences_header() {
    if (at == block.end) return false;
    u32 count = take(1);
    const u32 more = count == 255 ? 2 : count >> 7;
    if (more > block.end - at) return false;
    if (more) count = (more == 2 ? 0x7F00 : (count - 128) << 8) + take(more);
    if (count == 0 || at == block.end) return count == 0 && at == block.end;
    block.sequence_count = count;
    block.modes_at = at;
    const u32 modes = take(1);
#pragma unroll
    for (u32 kind = 0; kind < Code::KINDS; ++kind) {
      if (mode_of(modes, kind) != Mode::REPEAT) block.table_modes_at[kind] = block.modes_at;
      if (!block.table_modes_at[kind]) return false;
    }
    return !(modes & 3);
  }
};

// Checks a stream's headers, and counts what its blocks need.
//
// Several threads may share a stream. All walk it whole, which takes no longer, and each notes
// where its own part starts. So they can then describe its blocks side by side.
struct Survey {
  u32 blocks = 0, literals = 0, rounds = 0, most_rounds = 0;
  int status;
  Walker before_own;
  u32 first_own = 0, own_blocks = 0;

  __device__ __forceinline__ Survey(const Job& job, u32 stream, u32 part, u32 parts)
      : before_own(job, stream) {
    const u32 part_bytes = divide_up(job.source_bytes, parts);
    Walker walker = before_own;
    u32 least_bytes = 0;
    while (least_bytes <= job.target_bytes) {
      const bool is_own = walker.at - part * part_bytes < part_bytes;
      if (is_own && !own_blocks) {
        before_own = walker;
        first_own = blocks;
      }
      if (!walker.advance()) break;
      const Block& block = walker.block;
      const u32 its_rounds = divide_up(block.sequence_count, ROUND_SEQUENCES);
      ++blocks;
      own_blocks += is_own;
      literals += block.literal_count;
      rounds += its_rounds;
      most_rounds = max(most_rounds, its_rounds);
      least_bytes += block.literal_count + MIN_MATCH * block.sequence_count;
    }
    status = least_bytes > job.target_bytes ? (int)Status::TARGET_TOO_SMALL : walker.status;
  }

  // The job has claimed its scratch since.
  __device__ __forceinline__ void describe_own(const Job& job, Block* all_blocks) const {
    Walker walker = before_own;
    walker.block.literals_target += job.literals_start;
    walker.block.first_round += job.first_round;
    Block* out = all_blocks + job.first_block + first_own;
    for (u32 i = 0; i < own_blocks && walker.advance(); ++i) out[i] = walker.block;
  }
};
