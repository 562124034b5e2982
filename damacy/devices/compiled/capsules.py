"""Makes DLPack capsules, with the structs of DLPack 1.0.

Consumers call a deleter from any thread, while an exception is pending, and while the interpreter
shuts down. So it runs no Python, and in the last case leaves the memory to the system.
"""

from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, p_void, pointer, sizeof, struct, void
from cython.cimports.cpython.object import PyObject
from cython.cimports.damacy.agent.arrays import i32, i64, u8, u16, u32, u64
from cython.cimports.damacy.agent.objects import (
    Py_DecRef,
    Py_IncRef,
    Py_IsInitialized,
    PyCapsule_GetContext,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyCapsule_SetContext,
    PyGILState_Ensure,
    PyGILState_Release,
)
from cython.cimports.libc.stdlib import calloc, free

Tensor = struct(
    data=i64,
    device_type=i32,
    device_id=i32,
    ndim=i32,
    type_code=u8,
    bits=u8,
    lanes=u16,
    shape=pointer[i64],
    strides=pointer[i64],
    byte_offset=u64,
)
Managed = struct(tensor=Tensor, export=p_void, deleter=p_void)
Versioned = struct(major=u32, minor=u32, export=p_void, deleter=p_void, flags=u64, tensor=Tensor)
# A capsule points to one of the first two. The shape and the strides follow it.
Export = struct(managed=Managed, versioned=Versioned, owner=pointer[PyObject])

_IS_COPIED = declare(u64, 2)


@cfunc
@nogil
def _delete(export: p_void) -> void:
    if Py_IsInitialized():
        state = PyGILState_Ensure()
        Py_DecRef(cast(pointer[Export], export).owner)
        PyGILState_Release(state)
        free(export)


@cfunc
@nogil
def _delete_managed(managed: pointer[Managed]) -> void:
    _delete(managed.export)


@cfunc
@nogil
def _delete_versioned(versioned: pointer[Versioned]) -> void:
    _delete(versioned.export)


@cfunc
def _delete_unless_taken(capsule: pointer[PyObject]) -> void:
    """A consumer renames the capsule that it takes."""
    if PyCapsule_IsValid(capsule, b"dltensor") or PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        _delete(PyCapsule_GetContext(capsule))


def new_capsule(
    address: i64, shape: tuple, element: tuple, device: tuple, owner, versioned: bint, is_copy: bint
):
    """Of a contiguous tensor. `element` is its type's code and bits."""
    rank: i64 = len(shape)
    export = cast(pointer[Export], calloc(1, sizeof(Export) + 2 * rank * sizeof(i64)))
    if not export:
        raise MemoryError
    try:
        tensor = ref(export.managed.tensor)
        tensor.data, tensor.ndim, tensor.lanes = address, rank, 1
        tensor.device_type, tensor.device_id = device
        tensor.type_code, tensor.bits = element
        tensor.shape = cast(pointer[i64], export + 1)
        tensor.strides = tensor.shape + rank
        stride: i64 = 1
        for axis in range(rank - 1, -1, -1):
            tensor.shape[axis], tensor.strides[axis] = shape[axis], stride
            stride *= tensor.shape[axis]
        export.managed.export, export.managed.deleter = export, cast(p_void, _delete_managed)
        flags: u64 = _IS_COPIED if is_copy else 0
        export.versioned = Versioned(
            1, 0, export, cast(p_void, _delete_versioned), flags, tensor[0]
        )
        if versioned:
            capsule = PyCapsule_New(
                ref(export.versioned), b"dltensor_versioned", _delete_unless_taken
            )
        else:
            capsule = PyCapsule_New(ref(export.managed), b"dltensor", _delete_unless_taken)
    except BaseException:
        free(export)
        raise
    PyCapsule_SetContext(cast(pointer[PyObject], capsule), export)
    export.owner = cast(pointer[PyObject], owner)
    Py_IncRef(export.owner)
    return capsule
