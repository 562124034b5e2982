// Before the decoders: gives the blosc streams that the host left unread their size. One that
// claims more than its block holds gets none, and so fails.
extern "C" __global__ void read_sizes(const Stream* streams, i64 count, const i64* stream_of_row,
                                      const u8* staged, i64* source_bytes) {
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const Stream& stream = streams[stream_of_row[row]];
  if (!stream.size_unread) return;
  const u32 size = word_at<u32>(staged + stream.source - 4);
  source_bytes[row] = size <= stream.source_bytes ? size : 0;
}

// After the decoders: copies the streams that were stored raw, and judges the others.
// Block x takes the stream in row x of their columns. The rows of the grid share each copy.

__device__ bool checksum_matches(const Stream& stream, const u8* bytes) {
  if (stream.checksum == Checksum::NONE) return true;
  return (u32)xxh::hash(bytes, stream.target_bytes) == (u32)stream.checksum_value;
}

// By words. The source has any alignment, so each is cut from the two that hold its bytes.
__device__ void copy_stream(u8* __restrict__ target, const u8* __restrict__ source, u32 nbytes) {
  const u32 first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
  const u32 head = min(nbytes, (u32)(-(u64)target % 8)), words = (nbytes - head) / 8;
  const u32 skew = (u64)(source + head) % 8, tail = head + 8 * words;
  const u64* from = (const u64*)(source + head - skew);
  u64* to = (u64*)(target + head);
#pragma unroll 8
  for (u32 i = first; i < words; i += step) {
    const u64 low = __ldg(from + i), high = __ldg(from + i + (skew != 0));
    to[i] = low >> 8 * skew | high << 1 << (63 - 8 * skew);
  }
  if (first < head) target[first] = source[first];
  if (first < nbytes - tail) target[tail + first] = source[tail + first];
}

// `status_faults` has 4 bits for each status of the decoders.
// A step has the chunks below its entry of `stops`. Its verdict is the least (chunk << 8 | fault).
extern "C" __global__ void check_streams(const Stream* streams, const i64* stream_of_row,
                                         const i64* actual_bytes, const int* statuses,
                                         u64 status_faults,
                                         const u8* staged, u8* decoded, const i64* stops,
                                         u64* verdicts) {
  const u32 row = blockIdx.x;
  const Stream& stream = streams[stream_of_row[row]];
  u8* __restrict__ target = decoded + stream.target;
  if (stream.codec == Codec::COPY) {
    copy_stream(target, staged + stream.source, stream.target_bytes);
  } else if (threadIdx.x == 0 && blockIdx.y == 0) {
    const u32 status = min((u32)statuses[row], 15u);
    const int fault = status != 0                                ? status_faults >> 4 * status & 15
                      : actual_bytes[row] != stream.target_bytes ? Fault::SIZE
                      : !checksum_matches(stream, target)        ? Fault::CHECKSUM
                                                                 : 0;
    if (!fault) return;
    int step = 0;
    while (stream.chunk >= stops[step]) ++step;
    atomicMin(verdicts + step, (u64)stream.chunk << 8 | fault);
  }
}
