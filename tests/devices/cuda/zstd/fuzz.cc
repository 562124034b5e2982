// A libFuzzer target, compiled after the kernels by zstd_fuzz.py.
// An input is the target's size (2 bytes) and the source. It is decoded whole, and then spread.
#include <cstring>
#include <vector>

extern "C" size_t ZSTD_decompress(void*, size_t, const void*, size_t);
extern "C" unsigned ZSTD_isError(size_t);

template <typename Kernel, typename... Words>
static void run(Kernel kernel, unsigned x, unsigned y, unsigned threads, Words... each) {
  const fibers::W words[13] = {(fibers::W)each...};
  launch((fibers::Kernel)kernel, x, y, threads, words);
}

// Returns the status, and cuts the target to the actual size.
// Each part of the scratch is an allocation of its own here, so that ASan guards them all.
static int decode(const std::vector<u8>& source, std::vector<u8>& target, bool spread) {
  const u64 size = target.size(), source_bytes = source.size();
  const u64 max_blocks = SPARE_BLOCKS + size / BYTES_PER_BLOCK;
  const u64 max_rounds = max_blocks + size / (MIN_MATCH * ROUND_SEQUENCES);
  std::vector<Block> blocks(max_blocks);
  std::vector<Round> rounds(max_rounds);
  const u8* source_at = source.data();
  u8* target_at = target.data();
  Counters counters;
  Job job;
  i64 actual;
  int status;

  run(zstd_reset, 1, 1, 1, &counters, 0);
  run(zstd_parse, 1, 1, PARSE_THREADS, &counters, &job, blocks.data(), max_blocks, max_rounds, 1,
      &source_at, &source_bytes, &size, &actual, &target_at, &status, spread);
  run(zstd_entropy, 1, 2, 32, &counters, &job, blocks.data(), max_blocks, rounds.data());
  run(zstd_execute, 1, 1, THREADS, &job, blocks.data(), rounds.data(), 0);
  run(zstd_dense, 1, 1, THREADS, &counters, &job, 1, rounds.data());
  if (spread) {
    const u32 log = highest_bit(size / 8 + 16), max_segments = 1 + (size >> log);
    const u32 width = 1 + source_bytes % 7, tiles = divide_up(1 << log, TILE_BYTES);
    std::vector<Extent> extents(max_blocks);
    std::vector<Segment> segments(max_segments);
    std::vector<u32> ranks(max_segments), cells(width << log, ~0u);
    u32 length;
    run(zstd_measure, 1, 1, THREADS, &counters, &job, blocks.data(), max_blocks, extents.data(),
        rounds.data());
    run(zstd_place, 1, 1, THREADS, &counters, &job, blocks.data(), extents.data(), &length,
        max_segments, log);
    run(zstd_rank, 1, 1, THREADS, &counters, &job, extents.data(), &length, segments.data(),
        ranks.data(), log);
    for (u32 first = 0; first < counters.segments; first += width) {
      run(zstd_link, width, 1, THREADS, &counters, &job, segments.data(), cells.data(), first, log,
          blocks.data(), extents.data(), rounds.data());
      run(zstd_resolve, tiles, width, THREADS, &counters, &job, segments.data(), cells.data(),
          first, log, ranks.data());
    }
    run(zstd_verify, 1, 1, THREADS, &counters, &job, blocks.data(), max_blocks, extents.data());
  }
  if (status == Status::SCRATCH_TOO_SMALL) abort();
  target.resize(actual);
  return status;
}

extern "C" int LLVMFuzzerTestOneInput(const u8* input, size_t nbytes) {
  const size_t size = nbytes < 2 ? 0 : input[0] | input[1] << 8;
  if (!size) return 0;
  const std::vector<u8> source(input + 2, input + nbytes);
  std::vector<u8> whole(size), spread(size), expected(size);
  const bool refused = decode(source, whole, false);
  if (refused != (bool)decode(source, spread, true) || whole != spread) abort();
  if (refused) return 0;
  const size_t theirs = ZSTD_decompress(expected.data(), size, source.data(), source.size());
  if (ZSTD_isError(theirs) || whole.size() != theirs) abort();
  if (memcmp(whole.data(), expected.data(), theirs)) abort();
  return 0;
}
