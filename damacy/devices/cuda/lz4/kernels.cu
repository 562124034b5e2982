// A thread block decodes an LZ4 block, a window at a time. Each window takes at least one sequence.

// The format keeps matches so far from the end. liblz4 refuses blocks that do not.
constexpr u32 AFTER_MATCH_START = 12, AFTER_MATCH_END = 5;

struct TargetBytes {
  using Loaded = u8;
  static constexpr bool HAS_LONG_RUNS = true;
  Source source;
  u8* target;

  __device__ __forceinline__ u8 load(u32 origin) const {
    const u8* literal = source.bytes + min(origin & ~LITERAL, source.nbytes - 1);
    return *(origin & LITERAL ? literal : target + origin);
  }
  __device__ __forceinline__ u8* address(u32 at) const { return target + at; }
};

struct StreamMemory {
  TileMemory<> tiles;
  LinkMemory links;
  u32 sums[WARPS];
  u32 next_window;  // 0 after the last
  u32 run_start;    // from where the window's last match repeats one byte; else the window's end
};

// `room` is what the target has left at the sequence's start.
__device__ __forceinline__ int fault_of(const Sequence& sequence, u32 offset, u32 match_start,
                                        u32 room) {
  if (sequence.ending == Ending::UNREAD) return Status::TRUNCATED;
  const u32 after_literals = sequence.ending == Ending::MATCH
                                 ? max(sequence.match_length + AFTER_MATCH_END, AFTER_MATCH_START)
                                 : 0;
  if (sequence.literals_length + after_literals > room) return Status::TARGET_TOO_SMALL;
  const bool is_astray = sequence.ending == Ending::MATCH && (offset == 0 || offset > match_start);
  return is_astray ? Status::OFFSET : Status::OK;
}

// Shuffled numbers have whole planes of one byte, for which tiles are needless work.
__device__ __forceinline__ void repeat_byte(u8* target, u32 from, u32 stop) {
  __syncthreads();
  const u8 byte = target[from - 1];
#pragma unroll 8
  for (u32 at = from + threadIdx.x; at < stop; at += THREADS) target[at] = byte;
}

// For all threads. Returns the decoded size, or 0 if it has set the status.
__device__ __forceinline__ u32 decode_stream(const TargetBytes& output, u32 target_bytes,
                                             int* status, StreamMemory& memory) {
  const Source& source = output.source;
  memory.tiles.clear_starts();
  u32 window = 0, written = 0;
  do {
    const u32 place = find_sequence(source, window, memory.links);
    const bool is_real = place != NO_LINK;
    const Sequence sequence(source, is_real ? window + place : source.nbytes, ~0u);
    const bool has_match = sequence.ending == Ending::MATCH;
    const u32 offset = has_match ? sequence.offset(source) : 0;
    const bool is_last = is_real && sequence.link(window) == NO_LINK;
    if (is_last) memory.next_window = has_match ? sequence.end : 0;
    const u32 length = sequence.literals_length + sequence.match_length;
    u32 end = warp_prefix_sum(length);
    if (threadIdx.x % 32 == 31) memory.sums[threadIdx.x / 32] = end;
    __syncthreads();

    window = memory.next_window;
    const u32 stop = written + add_earlier_warps(memory.sums, end);
    end += written;
    const u32 start = end - length, match_start = start + sequence.literals_length;
    const u32 room = target_bytes - min(start, target_bytes);
    const int fault = is_real ? fault_of(sequence, offset, match_start, room) : 0;
    if (fault) atomicMax(status, fault);
    memory.tiles.copies[threadIdx.x] = {match_start, sequence.literals_at - start + LITERAL,
                                        0u - offset};
    if (is_last) memory.run_start = offset == 1 ? match_start : stop;
    if (__syncthreads_or(fault)) return 0;

    for (const u32 run_start = memory.run_start; written < run_start; written += TILE_BYTES) {
      write_tile(output, memory.tiles, written, stop, start, end);
    }
    if (written < stop) repeat_byte(output.target, written, stop);
    written = stop;
  } while (window);
  return written;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    lz4_streams(const u8* const* sources, const u64* source_bytes, const u64* target_bytes,
                i64* actual_bytes, u8* const* targets, int* statuses) {
  __shared__ StreamMemory memory;
  const u32 stream = blockIdx.x;
  const bool fits = max(source_bytes[stream], target_bytes[stream]) < MAX_STREAM_BYTES;
  if (threadIdx.x == 0) statuses[stream] = fits ? Status::OK : Status::STREAM_TOO_LARGE;
  const Source source = {in_global(sources[stream]), (u32)source_bytes[stream]};
  const TargetBytes output = {source, in_global(targets[stream])};
  u32 nbytes = 0;
  if (fits) nbytes = decode_stream(output, target_bytes[stream], statuses + stream, memory);
  if (threadIdx.x == 0) actual_bytes[stream] = nbytes;
}
