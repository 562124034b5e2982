"""Finds a buffer's address, in a tenth of the time that `ndarray.ctypes` takes."""

from cython import address as ref
from cython import cast, declare
from cython.cimports.cpython.buffer import PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cython.cimports.damacy.agent.arrays import i64


def address_of(buffer):
    """Of a contiguous one."""
    view = declare(Py_buffer)  # noqa: F821
    PyObject_GetBuffer(buffer, ref(view), PyBUF_SIMPLE)
    address = cast(i64, view.buf)
    PyBuffer_Release(ref(view))
    return address
