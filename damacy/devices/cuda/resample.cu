// Resamples boxes, as plan/resampling.py says. Block (x, y) writes every gridDim.y-th tile of row x.
// A box and an output have fewer than 2^31 voxels each.

constexpr u32 RESAMPLE_TILE = 4096;  // voxels; as in resample.py

// The two voxels around a place on one axis. Without a weight they are the same one.
struct Taps {
  u32 first, second;
  float weight;

  __device__ Taps(i64 place, i64 size) {
    constexpr int DROPPED = PLACE_BITS - WEIGHT_BITS;
    const i64 rounded = (place + (1 << (DROPPED - 1))) >> DROPPED;
    const u64 kept = rounded < 0 ? 0 : min(rounded, (size - 1) << WEIGHT_BITS);
    const u32 fraction = kept & ((1 << WEIGHT_BITS) - 1);
    first = kept >> WEIGHT_BITS;
    second = first + (fraction != 0);
    weight = fraction * (1.0f / (1 << WEIGHT_BITS));
  }
};

template <typename Float>
__device__ __forceinline__ Float mix(Float a, Float b, float weight) {
  if (weight == 0 || a == b) return a;
  return a * (1 - weight) + b * weight;
}

template <typename Float, typename Voxel>
__device__ __forceinline__ Float in_plane(const Voxel* plane, u32 width, Taps y, Taps x) {
  const Voxel *upper = plane + y.first * width, *lower = plane + y.second * width;
  const Float a = __ldg(upper + x.first), b = __ldg(upper + x.second);
  const Float c = __ldg(lower + x.first), d = __ldg(lower + x.second);
  return mix(mix(a, b, x.weight), mix(c, d, x.weight), y.weight);
}

template <typename Float>
__device__ bool takes_nan_pad(const Float* box, u32 area, u32 width, Taps z, Taps y, Taps x) {
#pragma unroll 1
  for (int corner = 0; corner < 8; ++corner) {
    const Float* voxel = box + (corner & 4 ? z.second : z.first) * area +
                         (corner & 2 ? y.second : y.first) * width +
                         (corner & 1 ? x.second : x.first);
    if (*voxel != *voxel && ((const u8*)voxel)[sizeof(Float) - 1] >> 7) return true;
  }
  return false;
}

template <typename Float>
__device__ __forceinline__ void store_mixed(u8* target, int output, Float value) {
  if (output == Dtype::F32) {
    *(float*)target = value;
  } else if (output == Dtype::F64) {
    *(double*)target = value;
  } else if (output == Dtype::F16 || output == Dtype::BF16) {
    *(u16*)target = output == Dtype::F16 ? to_half(value) : to_bfloat(value);
  } else {  // halves go away from 0
    store_bits(target, output, (i64)(value + (value < 0 ? -0.5 : 0.5)));
  }
}

template <typename Voxel, typename Float, bool LINEAR>
__device__ __forceinline__ void resample_tiles(const Resampling row, const u8* scratch, u8* slot) {
  const Voxel* box = (const Voxel*)(scratch + row.source);
  // A warp takes 4 x 8 voxels, which at any angle lie on fewer cache lines than 32 in a row.
  const u32 shift = row.extent1 % 4 ? 0 : 2, width = row.size2, area = row.size1 * width;
  const Divisor columns(row.extent2), bands(row.extent1 >> shift);
  const u32 size = row.extent0 * row.extent1 * row.extent2;
  for (u32 tile = blockIdx.y * RESAMPLE_TILE; tile < size; tile += gridDim.y * RESAMPLE_TILE) {
    const u32 stop = min(size, tile + RESAMPLE_TILE);
#pragma unroll 1
    for (u32 voxel = tile + threadIdx.x; voxel < stop; voxel += blockDim.x) {
      u32 i = voxel >> shift;
      const u32 k = columns.take(i);
      const u32 j = bands.take(i) << shift | (voxel & ((1 << shift) - 1));
      const Taps z(row.start0 + i * row.m00 + j * row.m01 + k * row.m02, row.size0);
      const Taps y(row.start1 + i * row.m10 + j * row.m11 + k * row.m12, row.size1);
      const Taps x(row.start2 + i * row.m20 + j * row.m21 + k * row.m22, row.size2);
      u8* target = slot + (row.target + i * row.stride0 + j * row.stride1 + k * row.stride2);
      if constexpr (LINEAR) {
        Float value = in_plane<Float>(box + z.first * area, width, y, x);
        if (z.weight != 0) {
          value = mix(value, in_plane<Float>(box + z.second * area, width, y, x), z.weight);
        }
        if constexpr (sizeof(Voxel) == sizeof(Float)) {  // integers are never NaN
          if (value != value && !takes_nan_pad(box, area, width, z, y, x)) {
            store_bits(target, row.dtype, row.substitute);
            continue;
          }
        }
        store_mixed(target, row.dtype, value);
      } else {
        *(Voxel*)target = __ldg(box + (z.first * area + y.first * width + x.first));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(256)
    resample(const Resampling* rows, const u8* scratch, u8* slot) {
  const Resampling& row = rows[blockIdx.x];
  if (row.linear) {
    switch (row.source_dtype) {
      case Dtype::U8: return resample_tiles<u8, float, true>(row, scratch, slot);
      case Dtype::I8: return resample_tiles<signed char, float, true>(row, scratch, slot);
      case Dtype::U16: return resample_tiles<u16, float, true>(row, scratch, slot);
      case Dtype::I16: return resample_tiles<short, float, true>(row, scratch, slot);
      case Dtype::F32: return resample_tiles<float, float, true>(row, scratch, slot);
      default: return resample_tiles<double, double, true>(row, scratch, slot);
    }
  }
  switch (row.dtype) {
    case Dtype::I8:
    case Dtype::U8:
    case Dtype::BOOL: return resample_tiles<u8, float, false>(row, scratch, slot);
    case Dtype::I32:
    case Dtype::U32:
    case Dtype::F32: return resample_tiles<u32, float, false>(row, scratch, slot);
    case Dtype::I64:
    case Dtype::U64:
    case Dtype::F64: return resample_tiles<u64, float, false>(row, scratch, slot);
    default: return resample_tiles<u16, float, false>(row, scratch, slot);
  }
}
