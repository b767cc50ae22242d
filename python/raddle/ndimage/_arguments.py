"""The arguments that the functions share, with the exceptions that SciPy raises for them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from raddle._arraylike import as_array, cast, find_library
from raddle._arrays import Array, Library, Shape, dtype_name
from raddle._words import describe

Axes = int | Iterable[int] | None
Origin = int | Sequence[int]

_MOST_KEPT, _MOST_KEPT_BYTES = 256, 1 << 16
_kept: dict[object, Array] = {}


def real_array(value: Any, like: Array | None = None) -> tuple[Array, Library]:
    array, library = as_array(value, like)
    if "complex" in dtype_name(array.dtype):
        raise TypeError("Complex type not supported")
    return array, library


def nonzero(array: Array) -> Array:
    """A mask as the operators read it."""
    return array if dtype_name(array.dtype) in ("bool", "uint8") else as_array(array != 0)[0]


def lattice(array: Array) -> str:
    """The `shape` attribute, in which a lone element has one axis."""
    return str(list(array.shape) or [1])


def chosen_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    if not isinstance(axes, Iterable) and not numpy.isscalar(axes):
        raise ValueError(f"`axes` is {describe(axes)}, but must be an integer, integers or None")
    listed = [operator.index(axis) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    for axis in listed:
        if not -ndim <= axis < ndim:
            raise ValueError(f"specified axis: {axis} is out of range for {ndim} axes")
    if len({axis % ndim for axis in listed}) < len(listed):
        raise ValueError(f"axes must be unique, and {listed} are not")
    return tuple(axis % ndim for axis in listed)


def for_each_axis(name: str, value: Any, count: int) -> list[Any]:
    values = [value] * count if isinstance(value, int | str) or not numpy.iterable(value) else list(value)
    if len(values) != count:
        raise RuntimeError(f"`{name}` has {len(values)} entries, but must have one for each of {count} axes")
    return values


def origins(origin: Origin, count: int) -> list[int]:
    return [operator.index(each) for each in for_each_axis("origin", origin, count)]


def reflected(origin: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The origin of a structure that has been reversed along every axis."""
    if len(sizes) < len(origin):
        raise IndexError(f"the structure has {len(sizes)} axes, but must have {len(origin)}")
    return [-each - (1 - size % 2) for each, size in zip(origin, sizes, strict=False)]


def centers(members: Array, origin: Sequence[int], axes: Sequence[int], ndim: int) -> list[int]:
    """Where a structure lies on the element. Its axes are `axes` in rising order, as in SciPy."""
    if members.ndim != len(axes):
        raise RuntimeError(f"the structure has {members.ndim} axes, but must have {len(axes)}")
    if members.size == 0:
        raise RuntimeError("the structure must not be empty")
    if len(axes) < ndim:
        origin = [each for _, each in sorted(zip(axes, origin, strict=True))]
    return [size // 2 + each for size, each in zip(members.shape, origin, strict=True)]


def offsets(members: Array, center: Sequence[int], axes: Sequence[int], ndim: int) -> Array:
    """A row for each member, with its offset on every axis of the lattice."""
    places = numpy.argwhere(members)
    rows = numpy.zeros((len(places), max(ndim, 1)), "int32")
    rows[:, sorted(axes)] = places - numpy.array(center, int)
    return rows


def beside(like: Array, library: Library, values: Array) -> Array:
    """A small constant on the device of `like`. It is kept, as copying it would wait for the device."""
    if isinstance(like, numpy.ndarray):
        return values
    if values.nbytes > _MOST_KEPT_BYTES:
        return library.from_numpy(like, values)
    key = (library, str(like.device), values.dtype, values.shape, values.tobytes())
    if (kept := _kept.get(key)) is None:
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        kept = _kept[key] = library.from_numpy(like, values)
    return kept


class Output:
    """Where a result goes: into the caller's array, or into a new one of a type."""

    def __init__(self, output: Any, like: Array, default: str, error: type[Exception] = RuntimeError) -> None:
        self.array = output if find_library(output) else None
        if self.array is not None:
            require_like("output", output, like, tuple(like.shape), error)
            self.dtype = dtype_name(output.dtype)
        elif type(output).__module__ == "torch":
            self.dtype = dtype_name(output)
        else:
            self.dtype = default if output is None else numpy.dtype(output).name

    def take(self, result: Array) -> Array:
        if self.array is None:
            return cast(result, self.dtype)
        self.array[...] = result
        return self.array


def require_like(name: str, array: Array, like: Array, shape: Shape, error: type[Exception]) -> None:
    """Checks an array that is to be written."""
    if find_library(array) is not find_library(like):
        raise TypeError(f"`{name}` is {describe(array)}, but must be {describe(like)} like `input`")
    if tuple(array.shape) != shape:
        raise error(f"`{name}` has the wrong shape: {tuple(array.shape)}, not {shape}")
