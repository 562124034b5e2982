# What these loops use of Linux, beyond the declarations that come with Cython.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.time cimport timespec

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_signal(pthread_cond_t*)
    int pthread_cond_broadcast(pthread_cond_t*)

cdef extern from "<sys/syscall.h>":
    long SYS_futex

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)

cdef extern from "<fcntl.h>":
    int AT_FDCWD, AT_EMPTY_PATH

cdef extern from "<sys/resource.h>":
    int RUSAGE_THREAD

cdef extern from "<sys/stat.h>" nogil:
    unsigned STATX_BASIC_STATS
    struct statx_timestamp:
        int64_t tv_sec
        uint32_t tv_nsec
    struct file_status "statx":
        unsigned short stx_mode
        uint64_t stx_ino, stx_size
        statx_timestamp stx_ctime, stx_mtime
    bint S_ISREG(unsigned mode)
    int statx(int folder, const char* path, int flags, unsigned mask, file_status*)

cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_read(int descriptor, uint64_t* value)
    int eventfd_write(int descriptor, uint64_t value)

cdef extern from "<poll.h>" nogil:
    short POLLIN
    struct pollfd:
        int fd
        short events, revents
    int ppoll(pollfd*, unsigned long count, const timespec* timeout, const void* signals)

cdef extern from "<string.h>" nogil:
    void* memmem(const void* text, size_t text_bytes, const void* part, size_t part_bytes)
