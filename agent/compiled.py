"""Numba, for the loops that run once per chunk, block or voxel.

Beside a busy training thread, each return to Python costs a wait for the GIL. So these loops are
either few, long calls that never hold it (`compiled`), or too short to be worth giving it up
(`brief`), or either, by their size (`Sized`). NumPy gives it up in nearly every call.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, Generic, TypeVar, cast, get_origin, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic
from numba.extending import typeof_impl
from numpy.typing import NDArray

from damacy.agent.code_cache import load_quickly

Function = TypeVar("Function", bound=Callable[..., Any])

Ints = Annotated[NDArray[np.int64], types.int64[::1]]
Ints2 = Annotated[NDArray[np.int64], types.int64[:, ::1]]
Ints3 = Annotated[NDArray[np.int64], types.int64[:, :, ::1]]
Flags = Annotated[NDArray[np.bool_], types.boolean[::1]]
Text = Annotated[bytes, numba.typeof(b"")]

as_int: Callable[[Any], int] = np.int64  # type: ignore[assignment]  # int() keeps Numba types narrow

_IMPORT = re.compile(r"^from (damacy[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_WORD = ir.IntType(64)
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_NOT_FOR_PYTHON: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile now, for the annotated argument types, or load the result of an earlier run."""
    return _compile(function, nogil=True)


def brief(function: Function) -> Function:
    """The same, but it keeps the GIL."""
    return _compile(function, nogil=False)


class Sized(Generic[Function]):
    """Gives up the GIL only for so many rows that they would hold up a training step."""

    _FEW_ROWS = 1024  # take a few tenths of a millisecond

    def __init__(self, function: Function) -> None:
        twin = FunctionType(function.__code__, function.__globals__, function.__name__)
        twin.__annotations__, twin.__qualname__ = function.__annotations__, f"{twin.__name__}-few"
        self._few, self._many = brief(cast(Function, twin)), compiled(function)

    def for_rows(self, rows: int) -> Function:
        return self._few if rows < self._FEW_ROWS else self._many


def helper(function: Function) -> Function:
    """For what only compiled code calls. It is compiled once, for the annotated types."""
    return cast(Function, _Helper(function, allocates=True))


def lean(function: Function) -> Function:
    """A helper that is called per chunk or block. It cannot allocate.

    In return it counts no references, which for a tuple of tables is two atomic steps on each.
    """
    return cast(Function, _Helper(function, allocates=False))


def inlined(function: Function) -> Function:
    """A helper that is compiled into each caller."""
    return cast(Function, numba.njit(forceinline=True, **_NOT_FOR_PYTHON)(function))


@dataclass(eq=False)
class _Helper:
    """Not compiled until a caller is, since a caller's cached code holds its own copy."""

    function: Callable[..., Any]
    allocates: bool

    @functools.cached_property
    def dispatcher(self) -> Any:
        options = {"_nrt": self.allocates, **_NOT_FOR_PYTHON}
        return numba.njit(_signature(self.function), **options)(self.function)


typeof_impl.register(_Helper, lambda value, context: numba.typeof(value.dispatcher))


def _compile(function: Function, nogil: bool) -> Function:
    # Numba's cache notices changes to this function's file, but not to those that it calls into.
    function.__qualname__ += f"-{_sources_digest(function.__module__)}"
    options = {"nogil": nogil, "_nrt": True, **_OPTIONS}
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache is writable
        dispatcher = numba.njit(**options)(function)
    else:
        load_quickly(dispatcher)
    dispatcher.compile(_signature(function))
    dispatcher.disable_compile()
    return cast(Function, dispatcher)


def _signature(function: Callable[..., Any]) -> tuple[Any, ...]:
    hints = get_type_hints(function, include_extras=True)
    return tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")


def _numba_type(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        kind = hint.__metadata__[0]
        return numba.from_dtype(kind) if isinstance(kind, np.dtype) else kind
    if hint in (int, bool):
        return numba.typeof(hint())
    members = get_type_hints(hint, include_extras=True).values()  # a NamedTuple
    return types.BaseTuple.from_types([_numba_type(member) for member in members], hint)


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def address_of(buffer: Any) -> int:
    """Of a writable one that is not empty. Faster than `ndarray.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def record(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


def rows_of(dtype: np.dtype[Any]) -> Any:
    """The Numba type of a table."""
    return numba.from_dtype(dtype)[::1]


@functools.cache
def _sources_digest(module: str) -> str:
    """Of the module, and of all modules of ours that it imports, at any depth."""
    seen, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            waiting += _read_module(name)[1]
    sources = b"".join(_read_module(name)[0] for name in sorted(seen))
    return hashlib.sha256(sources).hexdigest()[:12]


@functools.cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    """Its source, and the modules that it may import. Nothing for a package."""
    try:
        source = (
            Path(__file__).parents[2].joinpath(*name.split(".")).with_suffix(".py").read_bytes()
        )
    except OSError:
        return b"", []
    imported = []
    for parent, names in _IMPORT.findall(source.decode()):
        imported += [parent, *(f"{parent}.{child}" for child in re.findall(r"\w+", names))]
    return source, [each for each in imported if each.islower()]


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], _intrinsic(definition))


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """pointer(address, np.uint16)[i] is the i-th element at an address."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """memmove."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ends = [builder.inttoptr(end, ir.IntType(8).as_pointer()) for end in arguments[:2]]
        numba.core.cgutils.raw_memmove(builder, *ends, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def call_c(_: Any, address: Any, words: Any) -> Any:
    """Call a C function that takes and returns integers or pointers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = ir.FunctionType(_WORD, [_WORD] * len(words)).as_pointer()
        values = [builder.extract_value(arguments[1], i) for i in range(len(words))]
        return builder.call(builder.inttoptr(arguments[0], function), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(words))), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """A hint, so any address will do."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte_pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], kind)
        builder.call(hint, [builder.inttoptr(arguments[0], byte_pointer), *map(number, (0, 3, 1))])
        return context.get_dummy_value()

    return types.void(types.int64), emit


@inlined
def c_int(result: int) -> int:
    """Of a C function that returns an int, and so leaves the upper half undefined."""
    return as_int(np.int32(result))


def c_function(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@intrinsic
def fetch_and_add(_: Any, address: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _WORD.as_pointer())
        return builder.atomic_rmw("add", counter, arguments[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def call_named(_: Any, name: Any, words: Any) -> Any:
    """`call_c` for a function of the C library, by its literal name."""
    if not isinstance(name, types.StringLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * len(words))
        function = numba.core.cgutils.get_or_insert_function(
            builder.module, kind, name.literal_value
        )
        return builder.call(
            function, [builder.extract_value(arguments[1], i) for i in range(len(words))]
        )

    return types.int64(name, types.UniTuple(types.int64, len(words))), emit


@inlined
def byte_at(address: int) -> int:
    return as_int(pointer(address, np.uint8)[0])


@inlined
def uint32_at(address: int) -> int:
    """Little-endian, at any alignment."""
    low = byte_at(address) | byte_at(address + 1) << 8
    return low | byte_at(address + 2) << 16 | byte_at(address + 3) << 24


@inlined
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple
