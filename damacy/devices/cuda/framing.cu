// With GPUDirect Storage the host never sees a stream, yet it checks each one's framing before
// nvCOMP does (plan/compiled/frames.py). This copies just the bytes which those read to the host.

struct Framed {
  i64 start, nbytes, is_blosc;
};

struct Revealer {
  const u8* __restrict__ device;
  u8* __restrict__ host;

  // Also gives the first four as a little-endian number.
  __device__ u32 show(i64 at, i64 count, i64 end) const {
    u32 value = 0;
    for (i64 i = 0; i < count && at + i < end; ++i) {
      const u8 byte = host[at + i] = device[at + i];
      if (i < 4) value |= (u32)byte << 8 * i;
    }
    return value;
  }

  __device__ void show_stream(i64 at, i64 end) const {
    constexpr u32 ZSTD_MAGIC = 0xFD2FB528, RLE_BLOCK = 1;
    if (show(at, 4, end) != ZSTD_MAGIC) return;
    const u32 descriptor = show(at + 4, 1, end), single_segment = descriptor >> 5 & 1;
    const u32 size_bytes = descriptor >> 6 ? 1 << (descriptor >> 6) : single_segment;
    at += 6 - single_segment;
    show(at, size_bytes, end);
    at += size_bytes;
    for (u32 header = 0; at < end && !(header & 1);) {
      header = show(at, 3, end);
      at += 3 + ((header >> 1 & 3) == RLE_BLOCK ? 1 : header >> 3);
    }
    show(at, 4, end);
  }
};

extern "C" __global__ void reveal_framing(const Framed* ranges, i64 count, const u8* device,
                                          u8* host) {
  constexpr int MAX_SPLITS = 16;
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const Framed range = ranges[row];
  const Revealer revealer{device, host};
  const i64 end = range.start + range.nbytes;
  if (!range.is_blosc) return revealer.show_stream(range.start, end);
  i64 at = range.start;
  for (int split = 0; split < MAX_SPLITS && at + 4 <= end; ++split) {
    const i64 stop = at + 4 + revealer.show(at, 4, end);
    revealer.show_stream(at + 4, min(stop, end));
    at = stop;
  }
}
