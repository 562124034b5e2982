// The two places that decoded bytes can go to. Offsets count from `written`.

// A stream's target.
struct ByteOutput {
  u8* bytes;
  u32 capacity, written, member_start;

  __device__ __forceinline__ u32 skew() const { return ((u64)bytes + written) % GROUP_CELLS; }
  __device__ __forceinline__ u32 history() const {
    return min(written - member_start, WINDOW_BYTES);
  }
  __device__ __forceinline__ u32 earlier(int offset) const {
    return LITERAL | (bytes + written)[offset];
  }
  __device__ __forceinline__ void store(u32 offset, u32 cell) const {
    (bytes + written)[offset] = cell;
  }
  __device__ __forceinline__ void store_group(u32 offset, const CellGroup& group) const {
    const u32 low = __byte_perm(group.pair(0), group.pair(1), 0x6420);
    const u32 high = __byte_perm(group.pair(2), group.pair(3), 0x6420);
    *(u64*)(bytes + written + offset) = (u64)high << 32 | low;
  }
  __device__ __forceinline__ static u32 first_kept(u32) { return 0; }
};

// The last 32 KiB of a piece whose place in the target is not known yet (pieces.cu), as a ring of
// cells. A cell of UNKNOWN + n stands for byte n of the window before the piece.
struct WindowOutput {
  static constexpr u32 UNKNOWN = 0x8000;
  u16* ring;
  u32 capacity, written;

  __device__ __forceinline__ u16& cell(u32 offset) const {
    return ring[(written + offset) % WINDOW_BYTES];
  }
  __device__ __forceinline__ u32 skew() const { return written % GROUP_CELLS; }
  __device__ __forceinline__ u32 history() const { return WINDOW_BYTES; }
  __device__ __forceinline__ u32 earlier(int offset) const { return cell(offset); }
  __device__ __forceinline__ void store(u32 offset, u32 value) const { cell(offset) = value; }
  __device__ __forceinline__ void store_group(u32 offset, const CellGroup& group) const {
    *(uint4*)&cell(offset) = group.packed();
  }
  // Of `count` bytes that are stored at once.
  __device__ __forceinline__ static u32 first_kept(u32 count) {
    return count - min(count, WINDOW_BYTES);
  }
};
