// What lies around the blocks, in gzip (RFC 1952) and zlib (RFC 1950). Each thread reads it alike.

constexpr u32 DEFLATE_METHOD = 8, GZIP_MAGIC = 0x8B1F;

// These two return the offset of the first block, or 0 if the header is invalid.

__device__ __forceinline__ u32 after_zlib_header(const Source& source) {
  constexpr u32 WINDOW_TOO_LARGE = 0x80, NEEDS_DICTIONARY = 0x20;
  const u32 method = source.byte(0), flags = source.byte(1);
  const bool is_known = (method & (WINDOW_TOO_LARGE | 15)) == DEFLATE_METHOD;
  return is_known && (method << 8 | flags) % 31 == 0 && !(flags & NEEDS_DICTIONARY) ? 2 : 0;
}

__device__ __forceinline__ u32 after_gzip_header(const Source& source, u32 start) {
  constexpr u32 HAS_CRC = 2, HAS_EXTRA = 4, HAS_NAME = 8, HAS_COMMENT = 16, RESERVED = 0xE0;
  const u32 first = source.little_endian(start, 4), flags = first >> 24;
  if (low_bits(first, 24) != (DEFLATE_METHOD << 16 | GZIP_MAGIC) || flags & RESERVED) return 0;
  u32 at = start + 10;
  if (flags & HAS_EXTRA) at += 2 + source.little_endian(at, 2);
  for (u32 texts = __popc(flags & (HAS_NAME | HAS_COMMENT)); texts;) texts -= !source.byte(at++);
  if (!(flags & HAS_CRC)) return at;
  u32 state = ~0u;
  for (u32 i = start; i < at; ++i) state = crc_after_byte(state, source.byte(i));
  return low_bits(~state, 16) == source.little_endian(at, 2) ? at + 2 : 0;
}

__device__ __forceinline__ u32 after_header(bool is_gzip, const Source& source, u32 start) {
  return is_gzip ? after_gzip_header(source, start) : after_zlib_header(source);
}

// Steps over the trailer of a member that gave `nbytes` bytes, and returns a Status.
__device__ __forceinline__ int check_trailer(bool is_gzip, const Source& source, u32& at,
                                             u32 checksum, u32 nbytes) {
  const u32 start = at;
  at += is_gzip ? 8 : 4;
  if (at > source.nbytes) return Status::TRUNCATED;
  if (source.little_endian(start, 4) != checksum) return Status::CHECKSUM;
  return is_gzip && source.little_endian(start + 4, 4) != nbytes ? Status::STATED_SIZE : Status::OK;
}

// Any other bytes after a member are ignored, as on the host.
__device__ __forceinline__ bool has_next_member(bool is_gzip, const Source& source, u32 at) {
  return is_gzip && source.little_endian(at, 2) == GZIP_MAGIC;
}
