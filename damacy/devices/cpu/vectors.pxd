# compiled/vectors.h says what these do. Their last arguments must be literal numbers.

from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef extern from "vectors.h" nogil:
    int64_t LANES
    bint has_avx2()
    uint64_t reversed_bytes(uint64_t bits)
    void unshuffle_16_bytes(int64_t target, int64_t first_row, int64_t pitch, int typesize)
    void unshuffle_128_bits(int64_t target, int64_t first_row, int64_t pitch)
    void cast_one(int64_t target, int64_t source, int size, bint is_signed)
    void cast_lanes(int64_t target, int64_t source, int size, bint is_signed)
    float float_of(uint32_t bits)
    uint32_t bits_of(float value)
