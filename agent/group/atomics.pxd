# For memory that other processes use at the same time.

from libc.stdint cimport int64_t

cdef extern from * nogil:
    """
    #define atomic_get(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
    #define replace_if(place, expected, value) __sync_bool_compare_and_swap(place, expected, value)
    """
    int64_t atomic_get(int64_t* place)
    bint replace_if(int64_t* place, int64_t expected, int64_t value)
