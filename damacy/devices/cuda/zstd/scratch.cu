// What the stages hand to each other. Fields named `..._at` and `..._end` are offsets in a source.
//
// Literals need no scratch: those of all blocks are decoded to the end of the stream's target, and
// execution, which fills the target from its start, never overtakes those that it has yet to use.

constexpr u32 MAX_BLOCK_BYTES = 128 << 10, MIN_MATCH = 3, UNSTATED = ~0u;

namespace LiteralsType { enum { RAW, RLE, COMPRESSED, TREELESS }; }
namespace Mode { enum { PREDEFINED, RLE, FSE_COMPRESSED, REPEAT }; }
namespace Code { enum { LITERALS_LENGTH, OFFSET, MATCH_LENGTH, KINDS }; }

// A Raw_Block or RLE_Block is described as literals of that type and no sequences.
struct Block {
  u32 stream;
  u8 literals_type;
  bool four_streams, opens_frame, closes_frame;
  u32 literals_at, literals_end, literal_count;
  u32 literals_target;  // offset in the target
  u32 tree_at;          // in this block, or in the earlier one whose tree it uses
  u32 modes_at, end, sequence_count;
  u32 table_modes_at[Code::KINDS];  // `modes_at` of the block that describes each table
  u32 bitstream_at;                 // found by the sequences stage
  u32 first_round;
  u32 most_bytes;    // Block_Maximum_Size
  u32 content_size;  // of the frame, or UNSTATED
  u32 checksum_at;   // 0 if none follows this block
};

// A sequence as the serial stage leaves it: from the top, its match length code (6 bits), literals
// length code (6) and offset code (5), and the low bits of the position of its additional bits.
constexpr u32 POSITION_BITS = 15, POSITION_MASK = (1 << POSITION_BITS) - 1;
constexpr u32 LITERALS_CODE_SHIFT = POSITION_BITS + 5, MATCH_CODE_SHIFT = LITERALS_CODE_SHIFT + 6;
struct Round {
  uint4 records[ROUND_SEQUENCES / 4];
};

// How a stream is executed. A dense one has more blocks than its share of the scratch can describe.
namespace Method { enum { WHOLE, DENSE, SPREAD, DONE_IN_FIRST_TURN }; }

struct Job {
  const u8* source;
  u8* target;
  int* status;
  i64* actual_bytes;
  u32 source_bytes, target_bytes;
  u32 literals_start;  // offset in the target
  u32 first_block, blocks, first_round;
  u32 first_segment, spread_number;  // of a stream that is spread; see segments.cu
  u8 method;

  __device__ void fail(int reason) const {
    atomicMax(status, reason);
    *actual_bytes = 0;
  }
};

struct Counters {
  u64 blocks, rounds, dense_streams, spread_streams, claimed_segments, segments;
  bool is_second_turn;  // for the streams that found no scratch in the first
};

static_assert(sizeof(Block) <= BLOCK_BYTES && sizeof(Job) <= JOB_BYTES);
static_assert(sizeof(Round) == ROUND_BYTES && sizeof(Counters) <= COUNTERS_BYTES);

__device__ __forceinline__ u32 highest_bit(u32 value) { return 31 - __clz(value); }

__device__ __forceinline__ void prefetch(const u8* at) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
#endif
}

// All threads get the same answer, even if one of them is about to change the status.
__device__ __forceinline__ bool has_failed(const Job& job) {
  return __syncthreads_or(threadIdx.x == 0 && *(volatile int*)job.status);
}
