// Reads voxels out of a chunk. It is at most 1 GiB, so offsets within it take 32 bits.

constexpr int RUN = 4;  // voxels of a row that are read together

// Division by a multiplication, for numbers below 2^31.
struct Divisor {
  u32 value, magic, shift;

  __device__ Divisor(u32 divisor) : value(divisor), shift(32 - __clz(divisor - 1)) {
    magic = (((1ull << shift) - divisor) << 32) / divisor + 1;
  }

  // Leaves the quotient in `number`, and returns the remainder.
  __device__ u32 take(u32& number) const {
    u32 quotient = (__umulhi(number, magic) + number) >> shift;
    u32 remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

// Reads the bytes of a chunk out of its blocks, which may still be shuffled.
struct Chunk {
  u64 space;  // a number, since it is 0 where the blocks are given by address
  const i64* blocks;
  Divisor block_bytes, typesize;
  u32 nbytes, shuffle;

  __device__ Chunk(const Source& source, const u8* space, const i64* all_blocks)
      : space((u64)space),
        blocks(all_blocks + source.block_base),
        block_bytes(source.block_bytes),
        typesize(source.typesize),
        nbytes(source.nbytes),
        shuffle(source.shuffle) {}

  // Byte `plane` of element `element`, in a shuffled block of `count` elements.
  __device__ u8 unshuffled(const u8* block, u32 count, u32 element, u32 plane) const {
    const u8* first = block + plane * count;
    if (shuffle == Shuffle::BYTE) return __ldg(first + element);
    u32 byte = 0;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      byte |= (__ldg(first + (bit * (count / 8) + element / 8)) >> element % 8 & 1) << bit;
    }
    return byte;
  }

  // Blosc leaves a block as it is unless its elements fill whole bytes of bits.
  __device__ bool is_shuffled(u32 count) const {
    return shuffle == Shuffle::BYTE || (shuffle == Shuffle::BIT && count % 8 == 0);
  }

  __device__ u8 byte(u32 offset) const {
    u32 number = offset, within = block_bytes.take(number);
    const u8* block = (const u8*)(space + __ldg(blocks + number));
    u32 count = min(block_bytes.value, nbytes - (offset - within)), element = within;
    typesize.take(count);
    u32 plane = typesize.take(element);
    if (!is_shuffled(count) || element >= count) return __ldg(block + within);
    return unshuffled(block, count, element, plane);
  }

  // Whether each voxel is one element of one block, as it is with any usual writer.
  __device__ bool holds_whole(u32 size) const {
    return block_bytes.value % size == 0 && (shuffle == Shuffle::NONE || typesize.value == size);
  }

  template <typename Voxel, bool WHOLE>
  __device__ Voxel voxel(u32 offset) const {
    constexpr u32 SIZE = sizeof(Voxel);
    Voxel bits = 0;
    if (!WHOLE) {
#pragma unroll 1
      for (u32 i = 0; i < SIZE; ++i) bits |= (Voxel)byte(offset + i) << 8 * i;
      return bits;
    }
    u32 number = offset, within = block_bytes.take(number);
    const u8* block = (const u8*)(space + __ldg(blocks + number));
    u32 count = min(block_bytes.value, nbytes - (offset - within)) / SIZE;
    if (is_shuffled(count)) {
#pragma unroll
      for (u32 i = 0; i < SIZE; ++i) {
        bits |= (Voxel)unshuffled(block, count, within / SIZE, i) << 8 * i;
      }
    } else if ((u64)block % SIZE == 0) {
      bits = __ldg((const Voxel*)(block + within));
    } else {
#pragma unroll
      for (u32 i = 0; i < SIZE; ++i) bits |= (Voxel)__ldg(block + within + i) << 8 * i;
    }
    return bits;
  }

  // RUN voxels, `stride` bytes apart, of a chunk that holds them whole.
  template <typename Voxel>
  __device__ __forceinline__ void read_run(u32 offset, u32 stride, Voxel (&voxels)[RUN]) const {
    constexpr u32 SIZE = sizeof(Voxel);
    u32 number = offset, within = block_bytes.take(number);
    const u8* block = (const u8*)(space + __ldg(blocks + number));
    const u32 count = min(block_bytes.value, nbytes - (offset - within)) / SIZE;
    const bool in_one_block = within + (RUN - 1) * stride < block_bytes.value;
    for (Voxel& each : voxels) each = 0;
    if (!in_one_block || (shuffle == Shuffle::BIT && stride != SIZE)) {
#pragma unroll 1
      for (u32 i = 0; i < RUN; ++i) {
        for (u32 k = 1; k < RUN; ++k) voxels[k - 1] = voxels[k];  // an index would cost registers
        voxels[RUN - 1] = voxel<Voxel, true>(offset + i * stride);
      }
    } else if (!is_shuffled(count) && (u64)block % SIZE == 0) {
      for (u32 i = 0; i < RUN; ++i) {
        voxels[i] = __ldg((const Voxel*)(block + (within + i * stride)));
      }
    } else if (is_shuffled(count) && shuffle == Shuffle::BIT) {
      read_bits(block, count, within / SIZE, voxels);
    } else {
      const u32 plane_bytes = is_shuffled(count) ? count : 1;
#pragma unroll
      for (u32 i = 0; i < RUN; ++i) {
        const u32 first = is_shuffled(count) ? (within + i * stride) / SIZE : within + i * stride;
        for (u32 plane = 0; plane < SIZE; ++plane) {
          voxels[i] |= (Voxel)__ldg(block + (first + plane * plane_bytes)) << 8 * plane;
        }
      }
    }
  }

  // RUN elements in a row, whose bits are shuffled.
  template <typename Voxel>
  __device__ __forceinline__ void read_bits(const u8* block, u32 count, u32 element,
                                            Voxel (&voxels)[RUN]) const {
    const bool spans_two = element % 8 > 8 - RUN;
#pragma unroll 2
    for (u32 plane = 0; plane < sizeof(Voxel); ++plane) {
      u32 bytes = 0;
#pragma unroll
      for (u32 bit = 0; bit < 8; ++bit) {
        const u8* first = block + (plane * count + bit * (count / 8) + element / 8);
        const u32 bits = (__ldg(first) | (spans_two ? __ldg(first + 1) << 8 : 0)) >> element % 8;
        bytes |= ((bits & 15) * 0x00204081 & 0x01010101) << bit;  // one bit to each byte
      }
      for (u32 i = 0; i < RUN; ++i) voxels[i] |= (Voxel)(bytes >> 8 * i & 0xFF) << 8 * plane;
    }
  }
};
