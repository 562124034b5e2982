# The types and small helpers of all compiled code. An address is an i64, as it is in the tables.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove, memset

ctypedef int8_t i8
ctypedef int16_t i16
ctypedef int32_t i32
ctypedef int64_t i64
ctypedef uint8_t u8
ctypedef uint16_t u16
ctypedef uint32_t u32
ctypedef uint64_t u64
ctypedef float f32

ctypedef int64_t[::1] Ints
ctypedef int64_t[:, ::1] Ints2
ctypedef int64_t[:, :, ::1] Ints3
ctypedef uint8_t[::1] Flags

cdef enum:
    FEW_ROWS = 512  # take about a tenth of a millisecond, which is not worth giving up the GIL
    FEW_LIGHT_ROWS = 2048  # the same, where a loop only copies or adds a few of a row's numbers

cdef extern from * nogil:
    """
    #include <stdint.h>
    typedef int64_t c_word;
    typedef c_word (*c_function)(
        c_word, c_word, c_word, c_word, c_word, c_word, c_word, c_word, c_word, c_word, c_word);
    #define call_c_11(address, a, b, c, d, e, f, g, h, i, j, k, ...) \\
        ((c_function)(address))(a, b, c, d, e, f, g, h, i, j, k)
    #define call_c(...) call_c_11(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    #define call_c_int(...) ((int32_t)call_c(__VA_ARGS__))
    #define fetch_and_add(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_SEQ_CST)
    #define prefetch(address) __builtin_prefetch((void *)(address), 0)
    #define prefetch_to_write(address) __builtin_prefetch((void *)(address), 1)
    """
    # Call a C function with up to eleven integers. The second is for one that returns an `int`.
    i64 call_c(i64 address, ...)
    i64 call_c_int(i64 address, ...)
    i64 fetch_and_add(i64* counter, i64 amount)
    # Hints, so any address will do.
    void prefetch(i64 address)
    void prefetch_to_write(i64 address)

cdef extern from "Python.h" nogil:
    struct ThreadState "_ts"
    ThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(ThreadState*)


# For `with nogil` on a condition. Cython does not check that no Python runs between these two.
cdef inline void* leave_gil_if(bint condition) noexcept nogil:
    return PyEval_SaveThread() if condition else NULL


cdef inline void retake_gil(void* left) noexcept nogil:
    if left:
        PyEval_RestoreThread(<ThreadState*>left)


cdef inline void* first_row(object table, i64 row_bytes) except NULL:
    """Of a table of records. For a typed view, NumPy would first spell out all its fields."""
    cdef Py_buffer view
    PyObject_GetBuffer(table, &view, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)
    cdef void* first = view.buf
    cdef bint fits = view.itemsize == row_bytes
    PyBuffer_Release(&view)
    if not fits:
        raise ValueError("a table has rows of another type")
    return first


cdef inline i64* ints_at(i64 address) noexcept nogil:
    return <i64*>address


cdef inline u8* bytes_at(i64 address) noexcept nogil:
    return <u8*>address


cdef inline i64 byte_at(i64 address) noexcept nogil:
    return bytes_at(address)[0]


cdef inline i64 uint32_at(i64 address) noexcept nogil:
    """Little-endian, at any alignment."""
    cdef i64 low = byte_at(address) | byte_at(address + 1) << 8
    return low | byte_at(address + 2) << 16 | byte_at(address + 3) << 24


cdef inline i64 little_endian(i64 address, i64 count) noexcept nogil:
    cdef i64 value = 0, i
    for i in range(count):
        value |= byte_at(address + i) << 8 * i
    return value


cdef inline void copy_bytes(i64 target, i64 source, i64 count) noexcept nogil:
    memmove(<void*>target, <void*>source, count)


cdef inline i64 round_up(i64 value, i64 multiple) noexcept nogil:
    return (value + multiple - 1) // multiple * multiple


cdef inline double double_of(i64 bits) noexcept nogil:
    cdef double value
    memcpy(&value, &bits, 8)
    return value


cdef inline i64 bits_of_double(double value) noexcept nogil:
    cdef i64 bits
    memcpy(&bits, &value, 8)
    return bits


# These two give zeros. `np.zeros` would give up the GIL to do so.
cdef inline object new_ints(i64 count):
    import numpy
    array = numpy.empty(count, numpy.int64)
    cdef Ints values = array
    memset(&values[0], 0, 8 * count)
    return array


cdef inline object new_table(i64 rows, i64 columns):
    return new_ints(rows * columns).reshape(rows, columns)
