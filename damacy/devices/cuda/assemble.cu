// Unshuffles, crops, scales and casts. Block (x, y) writes every gridDim.y-th tile of placement x.

constexpr u32 TILE = 16384;  // voxels; as in run.py

template <typename Voxel>
__device__ __forceinline__ Voxel reversed(Voxel bits) {
  Voxel result = 0;
#pragma unroll
  for (u32 i = 0; i < sizeof(Voxel); ++i) result = result << 8 | (u8)(bits >> 8 * i);
  return result;
}

// From a voxel to the bits of the output.
struct Conversion {
  int dtype, output;
  bool is_scaled;
  Scaling scaling;

  __device__ Conversion(const Placement& part, const Source& source, const Walk& walk)
      : dtype(source.dtype),
        output(part.dtype),
        is_scaled(part.adjust != Adjust::CAST),
        scaling(part, walk.axes + walk.n_axes) {
    if (part.adjust == Adjust::SCALE_OTHER_SIGN) dtype = with_other_sign(dtype);
  }

  // Else the compiler copies the caller's loop for each outcome of each test of a type.
  __device__ __forceinline__ void forget_types() { asm volatile("" : "+r"(dtype), "+r"(output)); }

  template <typename Voxel, int COUNT>
  __device__ __forceinline__ void apply(const Voxel (&voxels)[COUNT], u64 (&bits)[COUNT]) const {
    if (is_scaled) return scaling.apply(voxels, dtype, bits, output);
    cast(voxels, dtype, bits, output);
  }
};

template <typename Bits>
__device__ __forceinline__ void store_run_as(u8* target, i64 stride, const u64 (&bits)[RUN]) {
  struct alignas(RUN * sizeof(Bits)) Run {
    Bits values[RUN];
  } run;
  for (int i = 0; i < RUN; ++i) run.values[i] = bits[i];
  if (stride == sizeof(Bits) && (u64)target % sizeof(Run) == 0) {
    *(Run*)target = run;
  } else {
    for (int i = 0; i < RUN; ++i) *(Bits*)(target + i * stride) = run.values[i];
  }
}

__device__ __forceinline__ void store_run(u8* target, i64 stride, u32 size,
                                          const u64 (&bits)[RUN]) {
  if (size == 4) return store_run_as<u32>(target, stride, bits);
  if (size == 2) return store_run_as<u16>(target, stride, bits);
  if (size == 1) return store_run_as<u8>(target, stride, bits);
  store_run_as<u64>(target, stride, bits);
}

// A thread takes runs of a row, whose voxels share the work of finding them. Runs are aligned in
// the batch, to be one store each. A row's first and last are moved into it, over their neighbours.
template <typename Voxel>
__device__ __forceinline__ void place_runs(const Placement& part, const Source& source,
                                           const Chunk& chunk, const Walk& walk, u8* out) {
  const u32 size = part.size, length = walk.extent0.value, output_size = size_of(part.dtype);
  const bool is_flipped = walk.target0 < 0, swaps = source.big_endian;
  const u32 start = (u32)(u64)out / output_size, skew = (is_flipped ? ~start : start) % RUN;
  const Divisor row_runs((skew + length + RUN - 1) / RUN);
  const u32 runs = size / length * row_runs.value, tiles = (size + TILE - 1) / TILE;
  const u32 tile_runs = (runs + tiles - 1) / tiles;
  const i64 stride = is_flipped ? -walk.target0 : walk.target0;
  if (is_flipped) out -= (RUN - 1) * stride;
  Conversion conversion(part, source, walk);
  for (u32 tile = blockIdx.y; tile < tiles; tile += gridDim.y) {
    const u32 stop = min(runs, (tile + 1) * tile_runs);
    for (u32 number = tile * tile_runs + threadIdx.x; number < stop; number += blockDim.x) {
      conversion.forget_types();
      u32 row = number, offset;
      const u32 index = min(max(RUN * row_runs.take(row), skew) - skew, length - RUN);
      i64 target;
      walk.locate_in_row(row, index, offset, target);
      Voxel read[RUN], voxels[RUN];
      chunk.read_run(offset, walk.source0, read);
      for (int i = 0; i < RUN; ++i) voxels[i] = is_flipped ? read[RUN - 1 - i] : read[i];
      for (Voxel& voxel : voxels) voxel = swaps ? reversed(voxel) : voxel;
      u64 bits[RUN];
      conversion.apply(voxels, bits);
      store_run(out + target, stride, output_size, bits);
    }
  }
}

// Calls `write` with the source's offset and the target's address, for each of a thread's voxels.
template <typename Write>
__device__ __forceinline__ void for_each_voxel(const Placement& part, const Walk& walk, u8* out,
                                               Write write) {
  const u32 size = part.size;
  for (u32 tile = blockIdx.y * TILE; tile < size; tile += gridDim.y * TILE) {
#pragma unroll 1
    for (u32 voxel = tile + threadIdx.x; voxel < min(size, tile + TILE); voxel += blockDim.x) {
      u32 offset;
      i64 target;
      walk.locate(voxel, offset, target);
      write(offset, out + target);
    }
  }
}

__device__ __forceinline__ void place_constant(const Placement& part, const Walk& walk, u8* out) {
  const int output = part.dtype;
  const u64 bits = part.substitute;
  for_each_voxel(part, walk, out, [=](u32, u8* target) { store_bits(target, output, bits); });
}

template <typename Voxel>
__device__ __forceinline__ void place(const Placement& part, const Source& source,
                                      const Chunk& chunk, const Walk& walk, u8* out) {
  const bool is_fill = source.space == Space::FILL, whole = chunk.holds_whole(sizeof(Voxel));
  if (!is_fill && whole && walk.extent0.value >= RUN) {
    return place_runs<Voxel>(part, source, chunk, walk, out);
  }
  const bool swaps = source.big_endian && !is_fill;
  const Voxel fill = source.fill;
  Conversion conversion(part, source, walk);
  for_each_voxel(part, walk, out, [&](u32 offset, u8* target) {
    conversion.forget_types();
    const Voxel read = is_fill ? fill
                       : whole ? chunk.voxel<Voxel, true>(offset)
                               : chunk.voxel<Voxel, false>(offset);
    const Voxel voxel[] = {swaps ? reversed(read) : read};
    u64 bits[1];
    conversion.apply(voxel, bits);
    store_bits(target, conversion.output, bits[0]);
  });
}

extern "C" __global__ void __launch_bounds__(256, 4)
    assemble(const Placement* placements, const Axis* axes, const Source* sources,
             const i64* blocks, const u8* staged, const u8* decoded, u8* slot) {
  const Placement& part = placements[blockIdx.x];
  if (blockIdx.y * TILE >= part.size) return;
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
