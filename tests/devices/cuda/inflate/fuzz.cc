// A libFuzzer target, compiled after the kernels by inflate_fuzz.py.
// An input is the target's size (2 bytes), a byte of choices, and the source.
#include <zlib.h>

#include <vector>

using Bytes = std::vector<u8>;

// What zlib makes of all members. False if it fails, or if `target` is too small.
static bool reference(const Bytes& source, int format, Bytes& target, size_t* taken = nullptr) {
  z_stream stream = {};
  inflateInit2(&stream, format);
  stream.next_in = (u8*)source.data(), stream.avail_in = source.size();
  stream.next_out = target.data(), stream.avail_out = target.size();
  bool has_ended;
  while ((has_ended = inflate(&stream, Z_FINISH) == Z_STREAM_END) && format > MAX_WBITS &&
         stream.avail_in >= 2 && (stream.next_in[0] | stream.next_in[1] << 8) == GZIP_MAGIC) {
    inflateReset(&stream);
  }
  if (taken) *taken = source.size() - stream.avail_in;
  target.resize(target.size() - stream.avail_out);
  inflateEnd(&stream);
  return has_ended;
}

// A fuzzer does not find checksums, so bare blocks get the header and trailer that fit them.
static Bytes wrapped(Bytes blocks, bool is_gzip, size_t size) {
  Bytes data(size);
  size_t taken;
  if (reference(blocks, -MAX_WBITS, data, &taken)) blocks.resize(taken);
  Bytes source = is_gzip ? Bytes{0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 0} : Bytes{0x78, 0x9C};
  source.insert(source.end(), blocks.begin(), blocks.end());
  const u32 trailer[] = {is_gzip ? (u32)crc32(0, data.data(), data.size())
                                 : __builtin_bswap32(adler32(1, data.data(), data.size())),
                         (u32)data.size()};
  source.insert(source.end(), (const u8*)trailer, (const u8*)trailer + (is_gzip ? 8 : 4));
  return Bytes(source.begin(), source.end());  // with no spare room, so that ASan guards its end
}

template <typename Kernel, typename... Words>
static void run(Kernel kernel, unsigned blocks, Words... each) {
  const fibers::W words[13] = {(fibers::W)each...};
  launch((fibers::Kernel)kernel, blocks, 1, THREADS, words);
}

extern "C" int LLVMFuzzerTestOneInput(const u8* input, size_t nbytes) {
  if (nbytes < 4) return 0;
  const u64 size = 1 + (input[0] | input[1] << 8), count = input[2] & 4 ? 5 : 0;
  const bool is_gzip = input[2] & 1, is_bare = input[2] & 2;
  Bytes source(input + 3, input + nbytes), target(size), expected(size);
  if (is_bare) source = wrapped(source, is_gzip, size);
  // Each part of the scratch is an allocation of its own here, so that ASan guards them all.
  std::vector<Piece> pieces(count);
  std::vector<u16> rings(count * WINDOW_BYTES);
  const u64 source_bytes = source.size();
  u8 *source_at = source.data(), *target_at = target.data();
  Chain chain;
  i64 actual;
  int status;

  const auto run_on_stream = [&](auto kernel, unsigned blocks, auto... words) {
    run(kernel, blocks, &source_at, &source_bytes, &target_at, &size, words...);
  };
  if (count) {
    run_on_stream(inflate_search, count, is_gzip, pieces.data());
    run_on_stream(inflate_measure, count, pieces.data(), rings.data());
    run_on_stream(inflate_link, 1, pieces.data(), rings.data(), &chain, count);
    run_on_stream(inflate_pieces, count, is_gzip, pieces.data(), &chain);
  }
  run_on_stream(inflate_streams, 1, is_gzip, pieces.data(), &chain, count, &actual, &status);

  if (reference(source, MAX_WBITS + 16 * is_gzip, expected) != (status == Status::OK)) abort();
  target.resize(actual);
  if (status == Status::OK && target != expected) abort();
  return 0;
}
