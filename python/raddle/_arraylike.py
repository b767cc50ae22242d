"""Arguments that SciPy, POT and NLTK also take as lists and numbers."""

from typing import Any

import numpy

from raddle._arrays import Array, Library, dtype_name, library_of

_NUMPY = library_of("", numpy.empty(0))


def find_library(value: object) -> Library | None:
    """The library of an array, and None for anything else."""
    if value is None:
        return None
    try:
        return _NUMPY if isinstance(value, numpy.ndarray) else library_of("", value)
    except TypeError:
        return None


def as_array(value: Any, like: Array | None = None) -> tuple[Array, Library]:
    """An array with its library. What is on the host and not yet of `like`'s library goes where that is."""
    library = find_library(value) or _NUMPY
    if library is not _NUMPY:
        return value, library
    array, library = numpy.asarray(value), find_library(like) or _NUMPY
    return (array if library is _NUMPY else library.from_numpy(like, array.copy())), library


def on_host(value: Any) -> Array:
    """Anything as a NumPy array."""
    return numpy.asarray((find_library(value) or _NUMPY).to_numpy(value))


def cast(array: Array, dtype: str) -> Array:
    """The array itself if it has that type, and otherwise a copy."""
    return array if dtype_name(array.dtype) == dtype else library_of("", array).dense(array, dtype)


def as_reals(function: str, **values: Any) -> tuple[list[Array], Library]:
    """Arrays of one library and one type: float32 if the arrays of floats are no wider, else float64."""
    arrays = [value for value in values.values() if find_library(value)]
    like = next((array for array in arrays if not isinstance(array, numpy.ndarray)), None)
    typed = arrays + [value for value in values.values() if isinstance(value, numpy.generic) and not arrays]
    floats = {name for array in typed if "float" in (name := dtype_name(array.dtype))}
    dtype = "float32" if floats and floats <= {"float32", "float16", "bfloat16"} else "float64"
    converted = []
    for argument, value in values.items():
        array, library = as_array(value, like)
        name = dtype_name(array.dtype)
        if not any(kind in name for kind in ("float", "int", "bool")):
            raise TypeError(f"{function}: `{argument}` is {name}, but must be real numbers")
        converted.append(cast(array, dtype))
    return converted, library
