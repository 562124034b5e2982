// Huffman-coded literals (RFC 8878, 3.1.1.3.1 and 4.2.2): a lane for each of a block's streams.

constexpr u32 HUFFMAN_STREAMS = 4, JUMP_TABLE_BYTES = 6, LITERALS_PER_STORE = 16;
constexpr u32 MIN_FOUR_STREAM_LITERALS = 6;  // libzstd refuses fewer
static_assert(2 * LITERALS_PER_STORE * MAX_CODE_BITS <= BITS_PER_REFILL);

struct LiteralsMemory {
  HuffmanTable table;
  union {
    TreeWorkspace work;
    Ring rings[HUFFMAN_STREAMS];
  };
  u32 depth;
};

// Whether the stream held exactly `count` literals.
__device__ __forceinline__ bool decode_huffman_stream(const Bitstream& stream, Ring& ring,
                                                      const HuffmanTable& table, u32 depth, u8* out,
                                                      u32 count) {
  if (stream.top < stream.bottom) return false;
  Reader reader(stream, ring);
  const u32 unused_bits = 32 - depth;
  const auto decode_singly = [&](u32 literals) {
    reader.refill();
#pragma unroll 1
    for (u32 i = 0; i < literals; ++i) {
      const u32 entry = table.entries[reader.window().high >> unused_bits];
      reader.position -= (int)(entry & 0xFF);
      *out++ = entry >> 8;
    }
  };
  const auto decode_eight = [&](u32& first_four, u32& last_four) {
    Window window = reader.window();
    u32 entries[8], sum = 0;
#pragma unroll
    for (u32& entry : entries) {
      sum += entry = table.entries[window.high >> unused_bits];
      window.take(entry);
    }
    reader.position -= (int)(sum & 0xFF);
    const auto literals_of = [](const u32* four) {
      return __byte_perm(__byte_perm(four[0], four[1], 0x51), __byte_perm(four[2], four[3], 0x51),
                         0x5410);
    };
    first_four = literals_of(entries);
    last_four = literals_of(entries + 4);
  };

  const u32 unaligned = min(count, (u32)(-(u64)out % LITERALS_PER_STORE));
  decode_singly(unaligned);
  count -= unaligned;
#pragma unroll 1
  for (; count >= LITERALS_PER_STORE; count -= LITERALS_PER_STORE, out += LITERALS_PER_STORE) {
    reader.refill();
    uint4 literals;
    decode_eight(literals.x, literals.y);
    decode_eight(literals.z, literals.w);
    *(uint4*)out = literals;
  }
  decode_singly(count);
  return reader.position == stream.bottom;
}

// Finds stream `number` of a block, and its literals. False if the sizes do not add up.
__device__ __forceinline__ bool find_huffman_stream(const Job& job, const Block& block, u32 number,
                                                    u32& at, u32& end, u32& first, u32& count) {
  const bool has_tree = block.literals_type == LiteralsType::COMPRESSED;
  at = has_tree ? tree_end(job.source, block.literals_at) : block.literals_at;
  end = block.literals_end;
  first = 0;
  count = block.literal_count;
  if (!block.four_streams) return true;
  const u32 share = divide_up(count, HUFFMAN_STREAMS);
  if (end - at < JUMP_TABLE_BYTES || count < MIN_FOUR_STREAM_LITERALS) return false;
  const u64 sizes = little_endian(job.source + at, JUMP_TABLE_BYTES);
  at += JUMP_TABLE_BYTES;
  for (u32 i = 0; i < number; ++i) at += (u16)(sizes >> 16 * i);
  first = number * share;
  count = number < 3 ? share : count - first;
  if (number < 3) end = at + (u16)(sizes >> 16 * number);
  return at < end && end <= block.literals_end;
}

// For a whole warp. Four lanes share a block and its memory; those with no block pass null.
__device__ __forceinline__ void decode_literals(const Job* jobs, const Block* block,
                                                LiteralsMemory& memory) {
  const u32 number = threadIdx.x % HUFFMAN_STREAMS;
  bool active = block && block->literals_type >= LiteralsType::COMPRESSED;
  const Job& job = jobs[active ? block->stream : 0];
  if (active && number == 0) {
    const bool fits = tree_end(job.source, block->tree_at) <= block->literals_end;
    memory.depth = fits ? read_tree(job.source, block->tree_at, memory.work, memory.table) : 0;
  }
  __syncwarp();
  u32 at, end, first, count;
  active = active && (number == 0 || block->four_streams);
  const bool found =
      active && memory.depth && find_huffman_stream(job, *block, number, at, end, first, count);
  __syncwarp();
  const bool decoded =
      found && decode_huffman_stream(Bitstream(job, at, end), memory.rings[number], memory.table,
                                     memory.depth,
                                     in_global(job.target) + block->literals_target + first, count);
  if (active && !decoded) job.fail(Status::LITERALS);
  __syncwarp();
}
