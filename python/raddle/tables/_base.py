"""What every table and filter does with its arrays."""

import numbers
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy

from raddle import _native
from raddle._arraylike import as_array, cast
from raddle._arrays import Array, Shape, dtype_name, library_of
from raddle._attributes import number
from raddle._held import allocated, held

Path = str | os.PathLike[str]
T = TypeVar("T", bound="Stored")


def type_name(dtype: Any) -> str:
    """The name of a type of any library, or of Python."""
    return dtype_name(dtype) if type(dtype).__module__ == "torch" else numpy.dtype(dtype).name


def exact(argument: str, value: Any) -> Any:
    """NumPy would make floats of a list with integers on both sides of 2**63."""
    if not isinstance(value, list | tuple):
        return value
    array = numpy.asarray(value)
    if array.dtype.kind != "f" or array.size == 0:
        return array
    elements = numpy.asarray(value, object)
    if not all(isinstance(element, numbers.Integral) for element in elements.flat):
        return array
    if array.min() < 0:
        raise ValueError(f"`{argument}` has both negative and uint64 integers, which no one type holds")
    return elements.astype("uint64")


def integers(argument: str, value: Any, like: Array | None = None) -> Array:
    array, _ = as_array(exact(argument, value), like)
    if 0 in array.shape and "int" not in dtype_name(array.dtype):
        return cast(array, "int64")
    if "int" not in dtype_name(array.dtype):
        raise TypeError(f"`{argument}` is {dtype_name(array.dtype)}, but must be integers of at most 64 bits")
    return array


def converted(argument: str, value: Any, dtype: str, like: Array | None = None) -> Array:
    """Integers of the same width are taken by their bits, and others only if they fit."""
    if "float" in dtype:
        array, _ = as_array(value, like)
        if not any(kind in dtype_name(array.dtype) for kind in ("float", "int")):
            raise TypeError(f"`{argument}` is {dtype_name(array.dtype)}, but must be real numbers")
        return cast(array, dtype)
    array = integers(argument, value, like)
    own = dtype_name(array.dtype)
    sizes = [numpy.dtype(name).itemsize for name in (own, dtype)]
    if sizes[0] == sizes[1] and (not isinstance(array, numpy.ndarray) or array.dtype.isnative):
        return library_of(argument, array).view(array, dtype)
    result = library_of(argument, array).dense(array, dtype)
    loses_sign = sizes[0] < sizes[1] and own[0] == "i" and dtype[0] == "u" and bool((array < 0).any())
    if loses_sign or (sizes[0] > sizes[1] and not bool((cast(result, own) == array).all())):
        raise ValueError(f"`{argument}` has a value that does not fit the table's {dtype}")
    return result


class Stored:
    """A table or a filter on one device.

    Its calls take arrays of NumPy, PyTorch, CuPy or JAX, and lists. Arrays on another device are copied,
    results are where the keys are, and every call waits for its result.
    """

    _KIND: str

    def __init__(self, capacity: int, device: Any, **options: Any) -> None:
        options["capacity"] = int(number("`capacity`", capacity, int, 0, 2**40))
        self._table = _native.Table(self._KIND, str(device), options)

    @classmethod
    def load(cls: type[T], path: Path, device: Any = "auto") -> T:
        """Reads a file that `save` wrote on any device.

        Raises:
            ValueError: The file is truncated or damaged, or holds another kind.
        """
        loaded = cls.__new__(cls)
        loaded._table = _native.Table.load(cls._KIND, str(device), os.fspath(path))
        return loaded

    def save(self, path: Path) -> None:
        """Writes a file, which replaces any other only once it is whole."""
        self._table.save(os.fspath(path))

    @property
    def capacity(self) -> int:
        """The keys that it has room for."""
        return int(self._table.describe()["capacity"])

    @property
    def device(self) -> str:
        """Where it is."""
        return str(self._table.describe()["device"])

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}={value!r}" for name, value in self._table.describe().items())
        return f"<{self._KIND} {facts}>"

    def _change(self, method: str, *arrays: Array) -> int:
        return self._table.call(method, list(map(held, arrays)), [])[0]

    def _made(self, method: str, like: Array | None, *arrays: Array) -> list[Array]:
        """Results whose sizes only the table knows."""
        like, results = numpy.empty(0) if like is None else like, []
        for made in self._table.call(method, list(map(held, arrays)), [])[1]:
            row, result = allocated(like, (made.length,), made.dtype)
            result.copy_from(made)
            results.append(row)
        return results

    def _filled(
        self, method: str, keys: Array, dtypes: Sequence[str], shape: Shape | None = None
    ) -> list[Array]:
        """Results with an entry for each key, which the table writes in place."""
        shape, library = tuple(keys.shape) if shape is None else shape, library_of("keys", keys)
        rows, results = zip(
            *(allocated(keys, shape, dtype.replace("bool", "uint8")) for dtype in dtypes), strict=True
        )
        self._table.call(method, [held(keys)], results)
        return [library.view(row, dtype).reshape(shape) for row, dtype in zip(rows, dtypes, strict=True)]
