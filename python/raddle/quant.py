"""Weights of 1 to 8 bits, and their product, on NumPy, PyTorch, CuPy and JAX arrays.

A format is `"int1"` to `"int8"`, which have zero points, the same with `"-sym"` for none, `"cubic1"` to
`"cubic8"`, or `"fp8"`. Arrays and errors are as in `raddle.nn`.
"""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from raddle import _native
from raddle._arrays import Array, Shape, dtype_name, library_of
from raddle._attributes import Json, number
from raddle._device import CHOSEN
from raddle._operator import SAME_DTYPE, Operator
from raddle._words import describe

__all__ = ["PackedWeight", "dequantize", "linear", "pack", "quantize"]

A = TypeVar("A", bound=Array)


@dataclass(frozen=True, eq=False)
class PackedWeight(Generic[A]):
    """A quantized `(n, k)` matrix, arranged for the CPU or for GPUs. `quantize` and `pack` make one.

    The arrangement may change from release to release, so store codes and scales, and not this.
    """

    data: A = field(repr=False)
    """Its bytes, of the library and on the device that it was made from."""
    shape: tuple[int, int]
    format: str
    group_size: int | None
    _packing: str = field(repr=False)


def quantize(weight: A, format: str, group_size: int | None = 128) -> PackedWeight[A]:
    """Rounds each weight to the nearest value that `format` offers, on the CPU, and packs the result.

    Args:
        weight: `(n, k)` floats. The result is for its device, or with NumPy for that of `raddle.device`.
        group_size: The neighbours in a row that share a scale: a multiple of 16, which need not divide `k`,
            or `None` for the whole row.
    """
    wanted = _wanted("quantize", "weight", weight, format, group_size)
    weights = _bytes("quantize", "weight", weight, wanted[:2], "float32")
    return _placed(weight, wanted, *_native.quantize(wanted, weights))


def pack(
    codes: A,
    scales: A,
    format: str,
    group_size: int | None = 128,
    *,
    zeros: A | None = None,
    curves: A | None = None,
    order: A | None = None,
) -> PackedWeight[A]:
    """Packs codes that were chosen elsewhere. A weight is its code's value times its group's scale.

    Args:
        codes: `(n, k)` integers from 0 to `2**bits - 1`. The value is `code - zero` for `"int4"` and the
            like, `code - 2**(bits - 1)` with `"-sym"`, and the E4M3 float with those bits for `"fp8"`.
        scales: `(n, groups)` floats, where `groups` is `ceil(k / group_size)`.
        zeros: `(n, groups)` integers, for a format with zero points.
        curves: `(n, groups, 2)`: `a` and `b` of a cubic format, which are rounded to float16. The value is
            `t * (a + b * abs(t) + (1 - a - b) * t**2)`, where `t = (code - m) / (m - 1)` and
            `m = 2**(bits - 1)`, and 0 for code 0. With one bit, the values are -1 and 1.
        order: `(k,)`: for each column of `codes`, the column of the input that it multiplies.
    """
    wanted = _wanted("pack", "codes", codes, format, group_size)
    n, k, *_ = wanted
    groups = (n, -(-k // (group_size or k)))
    packed = _native.pack(
        wanted,
        _bytes("pack", "codes", codes, (n, k), "uint8"),
        _bytes("pack", "scales", scales, groups, "float32"),
        b"" if zeros is None else _bytes("pack", "zeros", zeros, groups, "uint8"),
        b"" if curves is None else _bytes("pack", "curves", curves, (*groups, 2), "float16"),
        None if order is None else _bytes("pack", "order", order, (k,), "uint32"),
    )
    return _placed(codes, wanted, *packed)


def dequantize(weight: PackedWeight[A]) -> A:
    """The `(n, k)` float32 matrix that `weight` stands for, with its columns in the order of the input."""
    library = library_of("weight.data", _checked("dequantize", weight).data)
    values = _native.dequantize(weight._packing, library.to_numpy(weight.data).tobytes())
    return _from_bytes(weight.data, values, "float32", weight.shape)


_LINEAR = Operator(
    "quantized_linear",
    {"x": "input", "weight": "weight", "bias": "bias"},
    {"packings": Json, "activations": Json},
    fixed={"output": SAME_DTYPE, "norm_eps": 0.0, "rope_scale": 1.0, "fresh_weights": True},
    batch="rows",
    registered="linear",
    packed=["weight"],
)


def linear(
    input: A,
    weight: PackedWeight[A],
    bias: A | None = None,
    *,
    activations: Literal["int8", "fp8"] | None = None,
) -> A:
    """`input @ dequantize(weight).T + bias`, summed in float32.

    Args:
        input: `(..., k)`. The result is `(..., n)`, of this type.
        bias: `(n,)`. On a GPU, float16 or bfloat16, and of the input's type unless that is float32.
        activations: Rounds the input to 8 bits first, with a scale for each row and 128 columns.
    """
    if activations not in (None, "int8", "fp8"):
        raise ValueError(
            f"quantized_linear: `activations` is {activations!r}, but must be 'int8', 'fp8' or None"
        )
    packings = f"[{_checked('quantized_linear', weight)._packing}, null, null]"
    result: A = _LINEAR(
        input, weight.data, bias, packings=packings, activations=f'"{activations or "unrounded"}"'
    )
    return result


def _checked(function: str, weight: PackedWeight[A]) -> PackedWeight[A]:
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"{function}: `weight` is {describe(weight)}, but must come from `quantize` or `pack`"
        )
    return weight


def _wanted(
    function: str, argument: str, matrix: Array, format: str, group_size: int | None
) -> "_native.Wanted":
    """What the Rust side needs to know of a result that takes its shape and its device from `matrix`."""
    library = library_of(argument, matrix)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(
            f"{function}: `{argument}` has shape {tuple(matrix.shape)}, but must be (n, k) and not empty"
        )
    if not isinstance(format, str):
        raise TypeError(f"{function}: `format` is {describe(format)}, but must be a str such as 'int4'")
    if group_size is not None:
        group_size = int(number(f"{function}: `group_size`", group_size, int, 1, 2**30))
    if library.xp.__name__ == "numpy":
        device = CHOSEN.get()
    else:
        (placement,) = _native.Lent(library.lend((library.full(matrix, (1,), 0, "uint8"),))).placements()
        device = placement[0] if placement else "cpu"
    return matrix.shape[0], matrix.shape[1], format, group_size, device != "cpu"


def _from_bytes(like: A, data: bytes, dtype: str, shape: Shape) -> A:
    # Importing the package loads no array library.
    import numpy

    array: A = library_of("like", like).from_numpy(like, numpy.frombuffer(data, dtype).reshape(shape))
    return array


def _placed(like: A, wanted: "_native.Wanted", packing: str, data: bytes) -> PackedWeight[A]:
    n, k, format, group_size, _ = wanted
    return PackedWeight(
        _from_bytes(like, data, "uint8", (n, -1)), (n, k), format.strip().lower(), group_size, packing
    )


def _bytes(function: str, argument: str, array: Array, shape: Shape, dtype: str) -> bytes:
    """An argument as `dtype`. It must have this shape, and be floats or integers as that type is."""
    library, subject = library_of(argument, array), f"{function}: `{argument}`"
    kind, given = "float" if "float" in dtype else "int", dtype_name(array.dtype)
    if kind not in given:
        raise TypeError(f"{subject} is {given}, but must be {'floats' if kind == 'float' else 'integers'}")
    if tuple(array.shape) != shape:
        raise ValueError(f"{subject} has shape {tuple(array.shape)}, but must be {shape}")
    # NumPy has no bfloat16.
    values = library.to_numpy(library.dense(array, dtype) if kind == "float" else array)
    for extreme in (values.min(), values.max()) if kind == "int" else ():
        if extreme < 0 or extreme != extreme.astype(dtype):
            raise ValueError(f"{subject} holds {extreme}, which is out of range")
    return bytes(values.astype(dtype, copy=False).tobytes())
