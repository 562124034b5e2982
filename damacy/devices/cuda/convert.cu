// Casts one voxel, by the same rules as cpu/compiled/convert.py.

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

template <int SIZE>
__device__ __forceinline__ void store(u8* target, int output, u64 bits, int dtype) {
  if (output == Dtype::F32) {
    *(float*)target = to_float<SIZE, float>(bits, dtype);
  } else if (output == Dtype::F64) {
    *(double*)target = to_float<SIZE, double>(bits, dtype);
  } else if (output == Dtype::BF16 || output == Dtype::F16) {
    float value = to_odd_float<SIZE>(bits, dtype);
    u16 rounded = output == Dtype::F16 ? to_half(value) : to_bfloat(value);
    *(u16*)target = output == dtype ? bits : rounded;
  } else if (output == Dtype::I64 || output == Dtype::U64) {
    *(i64*)target = to_integer(bits, dtype);
  } else if (output == Dtype::I32 || output == Dtype::U32) {
    *(u32*)target = to_integer(bits, dtype);
  } else if (output == Dtype::I16 || output == Dtype::U16) {
    *(u16*)target = to_integer(bits, dtype);
  } else {
    *target = to_integer(bits, dtype);
  }
}

__device__ __forceinline__ void store_bits(u8* target, int output, u64 bits) {
  if (output == Dtype::F32 || output == Dtype::I32 || output == Dtype::U32) {
    *(u32*)target = bits;
  } else if (output == Dtype::F64 || output == Dtype::I64 || output == Dtype::U64) {
    *(u64*)target = bits;
  } else if (output == Dtype::I8 || output == Dtype::U8 || output == Dtype::BOOL) {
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

  __device__ __forceinline__ void store(u8* target, int output, double voxel) const {
    // These two are never fused into one operation, which would round otherwise than the host.
    double value = __dadd_rn(__dmul_rn(voxel, scale), offset);
    value = value < low ? low : value;  // unlike fmax, this keeps a NaN
    value = value > high ? high : value;
    bool gone = voxel == missing || value != value;
#pragma unroll 1
    for (int i = 0; i < n_more_missing; ++i) {
      gone |= voxel == __longlong_as_double(more_missing[i].target_stride);
    }
    if (output == Dtype::F32) {
      *(u32*)target = gone ? (u32)substitute : __float_as_uint((float)value);
    } else if (output == Dtype::F64) {
      *(double*)target = gone ? __longlong_as_double(substitute) : value;
    } else {
      const u16 rounded = output == Dtype::F16 ? to_half((float)value) : to_bfloat((float)value);
      *(u16*)target = gone ? (u16)substitute : rounded;
    }
  }
};
