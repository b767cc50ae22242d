"""The array libraries. Each has a module here, which is imported when its first array is seen."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

from raddle._words import describe

Array = Any
"""An array of NumPy, PyTorch, CuPy or JAX."""
Arrays = Sequence[Array | None]
Inputs = tuple[Array | None, ...]
Shape = tuple[int, ...]


class Library(Protocol):
    """What each of those modules has. Types go by the names that all libraries share, such as `float16`."""

    ARRAY: type
    xp: Any
    """The library's functions, of which operators may use those that all four spell alike."""

    def lend(self, arrays: Arrays) -> tuple[object, ...]:
        """Each array as a DLPack capsule, or as an object that has DLPack's C exchange API."""

    def allocator(self, like: Array, shape: Shape, dtype: str) -> Callable[[Array], Array]:
        """What makes a dense array on the device of one that is laid out as `like` is."""

    def full(self, like: Array, shape: Shape, value: float, dtype: str) -> Array:
        """A dense array of one value, on the device of `like`."""

    def dense(self, array: Array, dtype: str) -> Array:
        """A dense and aligned copy."""

    def view(self, array: Array, dtype: str) -> Array:
        """Its bytes as another type. If that has another size, the array has one axis."""

    def to_numpy(self, array: Array) -> Array:
        """Its values on the host."""

    def from_numpy(self, like: Array, values: Array) -> Array:
        """A copy on the device of `like`."""

    def stream(self, gpu: int) -> int | None:
        """The current CUDA stream. With `None`, a call waits for its result."""


# The module that defines each library's arrays, their class, and the module here.
_LIBRARIES = [
    ("numpy", "ndarray", "_numpy"),
    ("torch", "Tensor", "_torch"),
    ("cupy", "ndarray", "_cupy"),
    ("jax", "Array", "_jax"),
]
_BY_TYPE: dict[type, Library] = {}
_DTYPE_NAMES: dict[object, str] = {}


def library_of(argument: str, array: object) -> Library:
    """The library of an argument, which must be an array."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling() and isinstance(array, torch.Tensor):
        # Dynamo really runs an import, so the operators get registered even if this is their first use.
        from raddle._arrays import _torch

        return cast(Library, _torch)
    return _BY_TYPE.get(type(array)) or _find(argument, array)


def _find(argument: str, array: object) -> Library:
    for package, name, module in _LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(package), name, ())):
            if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
                raise TypeError(f"`{argument}` is a masked array, whose mask would be lost; use `filled`")
            return _BY_TYPE.setdefault(
                type(array), cast(Library, importlib.import_module(f"{__name__}.{module}"))
            )
    raise TypeError(f"`{argument}` is {describe(array)}, but must be an array of NumPy, PyTorch, CuPy or JAX")


def dtype_name(dtype: object) -> str:
    """The name that all libraries have for a type. NumPy's leaves the byte order out."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    # NumPy builds a name anew each time, which takes microseconds.
    return _DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, str(getattr(dtype, "name", dtype)))
