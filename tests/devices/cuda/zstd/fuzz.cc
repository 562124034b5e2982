// A libFuzzer target, compiled after the kernels by zstd_fuzz.py.
// An input is the target's size (2 bytes) and the source.
#include <cstring>
#include <vector>

extern "C" size_t ZSTD_decompress(void*, size_t, const void*, size_t);
extern "C" unsigned ZSTD_isError(size_t);

template <typename Kernel, typename... Words>
static void run(Kernel kernel, unsigned rows, unsigned threads, Words... each) {
  const fibers::W words[13] = {(fibers::W)each...};
  launch((fibers::Kernel)kernel, 1, rows, threads, words);
}

extern "C" int LLVMFuzzerTestOneInput(const u8* input, size_t nbytes) {
  if (nbytes < 2) return 0;
  const u64 size = input[0] | input[1] << 8, source_bytes = nbytes - 2;
  // Each part of the scratch is an allocation of its own here, so that ASan guards them all.
  const u64 max_blocks = SPARE_BLOCKS + size / BYTES_PER_BLOCK;
  const u64 max_rounds = max_blocks + size / (MIN_MATCH * ROUND_SEQUENCES);
  std::vector<Block> blocks(max_blocks);
  std::vector<Round> rounds(max_rounds);
  std::vector<u8> source(input + 2, input + nbytes), target(size), expected(size);
  u8 *source_at = source.data(), *target_at = target.data();
  Counters counters;
  Job job;
  i64 actual;
  int status;
  if (!size) return 0;

  run(zstd_reset, 1, 1, &counters);
  run(zstd_parse, 1, PARSE_THREADS, &counters, &job, blocks.data(), max_blocks, max_rounds, 1,
      &source_at, &source_bytes, &size, &actual, &target_at, &status);
  run(zstd_entropy, 2, 32, &counters, &job, blocks.data(), max_blocks, rounds.data());
  run(zstd_execute, 1, THREADS, &job, blocks.data(), rounds.data());
  run(zstd_dense, 1, THREADS, &counters, &job, 1, rounds.data());

  if (status == Status::SCRATCH_TOO_SMALL) abort();
  const size_t theirs = ZSTD_decompress(expected.data(), size, source_at, source_bytes);
  if (status) return 0;
  if (ZSTD_isError(theirs) || actual != (i64)theirs || memcmp(target_at, expected.data(), theirs)) abort();
  return 0;
}
