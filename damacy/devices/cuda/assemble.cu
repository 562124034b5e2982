// Unshuffles, crops, scales and casts. Block (x, y) writes every gridDim.y-th tile of placement x.
// A chunk is at most 1 GiB, so offsets within one take 32 bits.

constexpr u32 TILE = 16384;  // voxels; as in run.py
constexpr int IN_FLIGHT = 4;  // loads per thread before their first use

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
};

// From a voxel's number in a placement to its offsets. The two innermost axes stay in registers.
struct Walk {
  const Axis* axes;
  int n_axes;
  Divisor extent0, extent1;
  u32 source0, source1, source_last, source_start;
  i64 target0, target1, target_last;

  __device__ Walk(const Placement& part, const Axis* all_axes)
      : axes(all_axes + part.first_axis),
        n_axes(part.n_axes - part.n_more_missing),
        extent0(axes[0].extent),
        extent1(n_axes > 1 ? axes[1].extent : 1),
        source0(axes[0].source_stride),
        source1(axes[n_axes > 1].source_stride),
        source_last(axes[n_axes - 1].source_stride),
        source_start(part.source),
        target0(axes[0].target_stride),
        target1(axes[n_axes > 1].target_stride),
        target_last(axes[n_axes - 1].target_stride) {}

  __device__ void locate(u32 number, u32& source, i64& target) const {
    u32 index0 = extent0.take(number), index1 = extent1.take(number);
    source = source_start + index0 * source0 + index1 * source1;
    target = index0 * target0 + index1 * target1;
#pragma unroll 1
    for (int axis = 2; axis < n_axes - 1; ++axis) {
      u32 extent = axes[axis].extent, index = number % extent;
      number /= extent;
      source += index * (u32)axes[axis].source_stride;
      target += index * axes[axis].target_stride;
    }
    source += number * source_last;
    target += number * target_last;
  }
};

template <typename Voxel>
__device__ __forceinline__ Voxel reversed(Voxel bits) {
  Voxel result = 0;
#pragma unroll
  for (u32 i = 0; i < sizeof(Voxel); ++i) result = result << 8 | (u8)(bits >> 8 * i);
  return result;
}

template <typename Voxel, bool WHOLE, bool SCALED>
__device__ __forceinline__ void place_tiles(const Placement& part, const Source& source,
                                            const Chunk& chunk, const Walk& walk, u8* out) {
  constexpr int COUNT = WHOLE ? IN_FLIGHT : 1;
  const u32 size = part.size;
  int dtype = source.dtype, output = part.dtype;
  if (SCALED && part.adjust == Adjust::SCALE_OTHER_SIGN) dtype = with_other_sign(dtype);
  const bool is_fill = source.space == Space::FILL, swap = source.big_endian && !is_fill;
  const Voxel fill = source.fill;
  const Scaling scaling(part, walk.axes + walk.n_axes);
  for (u32 tile = blockIdx.y * TILE; tile < size; tile += gridDim.y * TILE) {
    const u32 stop = min(size, tile + TILE);
    for (u32 first = tile + threadIdx.x; first < stop; first += COUNT * blockDim.x) {
      // Else the compiler copies this loop for each outcome of each test of a type, without end.
      asm volatile("" : "+r"(dtype), "+r"(output));
      Voxel voxels[COUNT];
      i64 targets[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        u32 offset;
        walk.locate(min(first + i * blockDim.x, stop - 1), offset, targets[i]);
        voxels[i] = is_fill ? fill : chunk.voxel<Voxel, WHOLE>(offset);
      }
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        if (first + i * blockDim.x >= stop) break;
        Voxel bits = swap ? reversed(voxels[i]) : voxels[i];
        if (SCALED) {
          scaling.store(out + targets[i], output, to_float<sizeof(Voxel), double>(bits, dtype));
        } else {
          store<sizeof(Voxel)>(out + targets[i], output, bits, dtype);
        }
      }
    }
  }
}

template <typename Voxel>
__device__ __forceinline__ void place(const Placement& part, const Source& source,
                                      const Chunk& chunk, const Walk& walk, u8* out) {
  const bool whole = chunk.holds_whole(sizeof(Voxel));
  if (part.adjust != Adjust::CAST) {
    if (whole) return place_tiles<Voxel, true, true>(part, source, chunk, walk, out);
    return place_tiles<Voxel, false, true>(part, source, chunk, walk, out);
  }
  if (whole) return place_tiles<Voxel, true, false>(part, source, chunk, walk, out);
  place_tiles<Voxel, false, false>(part, source, chunk, walk, out);
}

__device__ __forceinline__ void place_constant(const Placement& part, const Walk& walk, u8* out) {
  const u32 size = part.size;
  const int output = part.dtype;
  const u64 bits = part.substitute;
  for (u32 tile = blockIdx.y * TILE; tile < size; tile += gridDim.y * TILE) {
#pragma unroll 1
    for (u32 voxel = tile + threadIdx.x; voxel < min(size, tile + TILE); voxel += blockDim.x) {
      u32 unused;
      i64 target;
      walk.locate(voxel, unused, target);
      store_bits(out + target, output, bits);
    }
  }
}

extern "C" __global__ void __launch_bounds__(256, 4)
    assemble(const Placement* placements, const Axis* axes, const Source* sources,
             const i64* blocks, const u8* staged, const u8* decoded, u8* slot) {
  const Placement& part = placements[blockIdx.x];
  if (blockIdx.y * TILE + threadIdx.x >= part.size) return;
  const Source& source = sources[part.chunk];
  const u8* space = source.space == Space::STAGED    ? staged
                    : source.space == Space::DECODED ? decoded
                                                     : nullptr;
  const Chunk chunk(source, space, blocks);
  const Walk walk(part, axes);
  u8* out = part.absolute ? (u8*)part.target : slot + part.target;
  if (part.adjust == Adjust::CONSTANT) return place_constant(part, walk, out);
  switch (source.itemsize) {
    case 1: return place<u8>(part, source, chunk, walk, out);
    case 2: return place<u16>(part, source, chunk, walk, out);
    case 4: return place<u32>(part, source, chunk, walk, out);
    default: return place<u64>(part, source, chunk, walk, out);
  }
}
