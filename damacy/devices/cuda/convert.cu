// Casts voxels, by the same rules as cpu/compiled/convert.py.

__device__ __forceinline__ float from_half(u16 bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return __builtin_bit_cast(_Float16, bits);
#endif
}

__device__ __forceinline__ u16 to_half(float value) {
#ifdef __CUDA_ARCH__
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return __builtin_bit_cast(u16, (_Float16)value);
#endif
}

__device__ __forceinline__ u16 to_bfloat(float value) {
  u32 bits = __float_as_uint(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Of an integer or bool type; a U64 keeps its bits.
__device__ __forceinline__ i64 to_integer(u64 bits, int dtype) {
  if (dtype == Dtype::I8) return (signed char)bits;
  if (dtype == Dtype::I16) return (short)bits;
  if (dtype == Dtype::I32) return (int)bits;
  return dtype == Dtype::BOOL ? bits != 0 : bits;
}

template <int SIZE, typename Float>
__device__ __forceinline__ Float to_float(u64 bits, int dtype) {
  if (SIZE == 8) {
    if (dtype == Dtype::F64) return __longlong_as_double(bits);
    return dtype == Dtype::U64 ? (Float)bits : (Float)(i64)bits;
  }
  if (SIZE == 4) {
    if (dtype == Dtype::F32) return __uint_as_float(bits);
    return dtype == Dtype::U32 ? (Float)(u32)bits : (Float)(int)bits;
  }
  if (SIZE == 2 && dtype == Dtype::F16) return from_half(bits);
  if (SIZE == 2 && dtype == Dtype::BF16) return __uint_as_float(bits << 16);
  return (int)to_integer(bits, dtype);
}

// Rounding to odd on the way keeps the final rounding to a 16-bit float exact.
template <int SIZE>
__device__ __forceinline__ float to_odd_float(u64 bits, int dtype) {
  if (SIZE < 4 || dtype == Dtype::F32) return to_float<SIZE, float>(bits, dtype);
  if (SIZE == 8 && dtype != Dtype::F64) {
    u64 size = dtype == Dtype::I64 && (i64)bits < 0 ? -bits : bits;
    if (size > 1ull << 53 && bits & 0x7FF) bits = (bits & ~0x7FFull) | 0x800;
  }
  double value = to_float<SIZE, double>(bits, dtype);
  float nearest = value;
  u32 result = __float_as_uint(nearest);
  if (fabs((double)nearest) > fabs(value)) return __uint_as_float((result - 1) | 1);
  return __uint_as_float(fabs((double)nearest) < fabs(value) ? result | 1 : result);
}

template <typename Value, int COUNT, typename Convert>
__device__ __forceinline__ void map(const Value (&values)[COUNT], u64 (&bits)[COUNT],
                                    Convert convert) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) bits[i] = convert(values[i]);
}

// Several at once, which share the tests of the output's type. Its bits are the low ones.
template <typename Voxel, int COUNT>
__device__ __forceinline__ void cast(const Voxel (&voxels)[COUNT], int dtype, u64 (&bits)[COUNT],
                                     int output) {
  constexpr int SIZE = sizeof(Voxel);
  if (output == dtype && output != Dtype::BOOL) {
    map(voxels, bits, [](u64 raw) { return raw; });
  } else if (output == Dtype::F32) {
    map(voxels, bits,
        [=](u64 raw) { return __float_as_uint(to_float<SIZE, float>(raw, dtype)); });
  } else if (output == Dtype::BF16) {
    map(voxels, bits, [=](u64 raw) { return to_bfloat(to_odd_float<SIZE>(raw, dtype)); });
  } else if (output == Dtype::F16) {
    map(voxels, bits, [=](u64 raw) { return to_half(to_odd_float<SIZE>(raw, dtype)); });
  } else if (output == Dtype::F64) {
    map(voxels, bits,
        [=](u64 raw) { return __double_as_longlong(to_float<SIZE, double>(raw, dtype)); });
  } else {
    map(voxels, bits, [=](u64 raw) { return to_integer(raw, dtype); });
  }
}

__device__ __forceinline__ u32 size_of(int dtype) {
  if (dtype == Dtype::F32 || dtype == Dtype::I32 || dtype == Dtype::U32) return 4;
  if (dtype == Dtype::F64 || dtype == Dtype::I64 || dtype == Dtype::U64) return 8;
  return dtype == Dtype::I8 || dtype == Dtype::U8 || dtype == Dtype::BOOL ? 1 : 2;
}

__device__ __forceinline__ void store_bits(u8* target, int output, u64 bits) {
  const u32 size = size_of(output);
  if (size == 4) {
    *(u32*)target = bits;
  } else if (size == 8) {
    *(u64*)target = bits;
  } else if (size == 1) {
    *target = bits;
  } else {
    *(u16*)target = bits;
  }
}

__device__ __forceinline__ int with_other_sign(int dtype) {
  if (Dtype::I8 <= dtype && dtype <= Dtype::I64) return dtype + Dtype::U8 - Dtype::I8;
  if (Dtype::U8 <= dtype && dtype <= Dtype::U64) return dtype - Dtype::U8 + Dtype::I8;
  return dtype;
}

// Adjust::SCALE and SCALE_OTHER_SIGN. The output is a float.
struct Scaling {
  double scale, offset, missing, low, high;
  u64 substitute;
  const Axis* more_missing;
  int n_more_missing;

  __device__ Scaling(const Placement& part, const Axis* more_missing)
      : scale(__longlong_as_double(part.scale)),
        offset(__longlong_as_double(part.offset)),
        missing(__longlong_as_double(part.missing)),
        low(__longlong_as_double(part.low)),
        high(__longlong_as_double(part.high)),
        substitute(part.substitute),
        more_missing(more_missing),
        n_more_missing(part.n_more_missing) {}

  // As `cast`.
  template <typename Voxel, int COUNT>
  __device__ __forceinline__ void apply(const Voxel (&voxels)[COUNT], int dtype,
                                        u64 (&bits)[COUNT], int output) const {
    double read[COUNT], values[COUNT];
    bool gone[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      read[i] = to_float<sizeof(Voxel), double>(voxels[i], dtype);
      // These two are never fused into one operation, which would round otherwise than the host.
      double value = __dadd_rn(__dmul_rn(read[i], scale), offset);
      value = value < low ? low : value;  // unlike fmax, this keeps a NaN
      values[i] = value > high ? high : value;
      gone[i] = read[i] == missing || value != value;
    }
#pragma unroll 1
    for (int more = 0; more < n_more_missing; ++more) {
      const double other = __longlong_as_double(more_missing[more].target_stride);
      for (int i = 0; i < COUNT; ++i) gone[i] |= read[i] == other;
    }
    if (output == Dtype::F32) {
      map(values, bits, [](double value) { return __float_as_uint((float)value); });
    } else if (output == Dtype::BF16) {
      map(values, bits, [](double value) { return to_bfloat((float)value); });
    } else if (output == Dtype::F16) {
      map(values, bits, [](double value) { return to_half((float)value); });
    } else {
      map(values, bits, [](double value) { return __double_as_longlong(value); });
    }
    for (int i = 0; i < COUNT; ++i) bits[i] = gone[i] ? substitute : bits[i];
  }
};
