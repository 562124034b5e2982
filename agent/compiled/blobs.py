"""Looks through a batch's blobs, of which there may be hundreds."""

from cython import cast, pointer
from cython.cimports.cpython.object import PyObject
from cython.cimports.damacy.agent.arrays import i64, prefetch
from cython.cimports.damacy.agent.objects import (
    PyList_GetItem,
    PyTuple_Check,
    PyTuple_GetItem,
    PyTuple_Size,
    PyUnicode_Check,
    PyUnicode_GetLength,
    PyUnicode_ReadChar,
    prefetch_items,
)


def are_paths(blobs: list):
    """Whether each is a Blob with an absolute path.

    They are seldom in this core's cache. So it fetches all at once, and then all their fields.
    """
    listed, count = cast(pointer[PyObject], blobs), len(blobs)
    for number in range(count):
        prefetch(cast(i64, PyList_GetItem(listed, number)))
    for number in range(count):
        blob = PyList_GetItem(listed, number)
        if not (PyTuple_Check(blob) and PyTuple_Size(blob) == 3):
            return False
        prefetch_items(blob)
    for number in range(count):
        uri = PyTuple_GetItem(PyList_GetItem(listed, number), 0)
        if not (PyUnicode_Check(uri) and PyUnicode_GetLength(uri)):
            return False
        if PyUnicode_ReadChar(uri, 0) != ord("/"):
            return False
    return True
