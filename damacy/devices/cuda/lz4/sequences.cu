// Finds the sequences of an LZ4 block, one for each thread.
//
// Where a sequence starts follows only from the one before. So every byte of a window is read as
// if one started there, which links it to a later byte. Thread n follows n links from the first.

constexpr u32 MIN_MATCH = 4, LEAST_SEQUENCE_BYTES = 3;
constexpr u32 WINDOW_BYTES = LEAST_SEQUENCE_BYTES * THREADS;
constexpr u32 NO_LINK = WINDOW_BYTES;
// A sequence with more length bytes ends its window. Else runs of 255 would take quadratic time.
constexpr u32 MOST_LINKED_LENGTH_BYTES = 16;

struct Source {
  const u8* bytes;
  u32 nbytes;
};

// A block ends with a sequence that has no match.
namespace Ending { enum { MATCH, LAST_LITERALS, UNREAD }; }

struct Sequence {
  u32 ending = Ending::UNREAD;
  u32 literals_at = 0, literals_length = 0, match_length = 0;
  u32 end, length_bytes = 0;

  __device__ __forceinline__ Sequence(const Source& source, u32 at, u32 most_length_bytes)
      : end(at) {
    if (end >= source.nbytes) return;
    const u32 token = __ldg(source.bytes + end++);
    literals_length = token >> 4;
    if (!extend(literals_length, source, most_length_bytes)) return;
    literals_at = end;
    end += literals_length;
    if (end == source.nbytes) ending = Ending::LAST_LITERALS;
    end += 2;
    if (end > source.nbytes) return;
    match_length = token & 15;
    if (extend(match_length, source, most_length_bytes)) ending = Ending::MATCH;
    match_length += MIN_MATCH;
  }

  __device__ __forceinline__ u32 offset(const Source& source) const {
    const u8* at = source.bytes + literals_at + literals_length;
    return __ldg(at) | __ldg(at + 1) << 8;
  }

  // Where the next one starts in the window.
  __device__ __forceinline__ u32 link(u32 window) const {
    const bool is_linked = ending == Ending::MATCH && length_bytes <= MOST_LINKED_LENGTH_BYTES;
    return is_linked ? min(end - window, NO_LINK) : NO_LINK;
  }

 private:
  __device__ __forceinline__ bool extend(u32& length, const Source& source, u32 most_bytes) {
    for (u32 more = length == 15 ? 255 : 0; more == 255; ++length_bytes) {
      if (end == source.nbytes || length_bytes == most_bytes) return false;
      more = __ldg(source.bytes + end++);
      length = min(length + more, MAX_STREAM_BYTES);  // too long for any stream, and no sum wraps
    }
    return true;
  }
};

struct LinkMemory {
  u16 links[2][WINDOW_BYTES + 1];  // by turns, each leading twice as far as the one before
};

// For all threads. Returns where this one's sequence starts in the window, or NO_LINK.
__device__ __forceinline__ u32 find_sequence(const Source& source, u32 window, LinkMemory& memory) {
  u32 links[LEAST_SEQUENCE_BYTES], found = 0;
#pragma unroll
  for (u32 i = 0; i < LEAST_SEQUENCE_BYTES; ++i) {
    const u32 at = window + i * THREADS + threadIdx.x;
    links[i] = Sequence(source, at, MOST_LINKED_LENGTH_BYTES).link(window);
  }
  if (threadIdx.x < 2) memory.links[threadIdx.x][NO_LINK] = NO_LINK;
#pragma unroll
  for (u32 reach = 1, turn = 0; reach < THREADS; reach *= 2, turn ^= 1) {
    u16* table = memory.links[turn];
    for (u32 i = 0; i < LEAST_SEQUENCE_BYTES; ++i) table[i * THREADS + threadIdx.x] = links[i];
    __syncthreads();
    if (table[0] == NO_LINK) return threadIdx.x < reach ? found : NO_LINK;
    if (threadIdx.x & reach) found = table[found];
    for (u32& link : links) link = table[link];
  }
  return found;
}
static_assert((THREADS & (THREADS - 1)) == 0);
