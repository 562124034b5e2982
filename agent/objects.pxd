# Python's C API, on references that Cython does not count. The caller checks the objects' types.

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t

cdef extern from "Python.h" nogil:
    ctypedef int PyGILState_STATE
    PyGILState_STATE PyGILState_Ensure()
    void PyGILState_Release(PyGILState_STATE)
    bint Py_IsInitialized()
    void Py_IncRef(PyObject*)
    void Py_DecRef(PyObject*)

cdef extern from "Python.h":
    object PyCapsule_New(void*, const char* name, void (*destructor)(PyObject*) noexcept)
    bint PyCapsule_IsValid(PyObject*, const char* name)
    void* PyCapsule_GetContext(PyObject*)
    int PyCapsule_SetContext(PyObject*, void*)

    PyObject* PyList_GetItem(PyObject*, int64_t)

    bint PyLong_CheckExact(PyObject*)
    int64_t PyLong_AsLongLongAndOverflow(PyObject*, int32_t* overflow)

    bint PyTuple_Check(PyObject*)
    bint PyTuple_CheckExact(PyObject*)
    PyObject* PyTuple_GetItem(PyObject*, int64_t)
    int64_t PyTuple_Size(PyObject*)

    bint PyUnicode_Check(PyObject*)
    int64_t PyUnicode_GetLength(PyObject*)
    int64_t PyUnicode_ReadChar(PyObject*, int64_t)

cdef extern from *:
    void __builtin_prefetch(void*)


cdef inline void prefetch_items(PyObject* parent) noexcept:
    """Of a tuple. Any other object will do too."""
    cdef int64_t number
    for number in range(PyTuple_Size(parent) if PyTuple_Check(parent) else 0):
        __builtin_prefetch(PyTuple_GetItem(parent, number))
