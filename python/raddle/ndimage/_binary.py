"""Morphology of masks. Any element that is not zero is set, and results are `bool`."""

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

import numpy

from raddle._arraylike import find_library, on_host
from raddle._arrays import Array, Shape
from raddle._attributes import Json
from raddle._operator import Operator
from raddle.ndimage._arguments import (
    Axes,
    Origin,
    Output,
    beside,
    centers,
    chosen_axes,
    for_each_axis,
    lattice,
    nonzero,
    offsets,
    origins,
    real_array,
    reflected,
)

_BINARY = Operator(
    "binary_morphology",
    {"input": "input", "taps": "structure", "mask": "mask"},
    {"shape": Json, "rule": Json, "iterations": Json, "border": bool},
    batch="elements",
)


def generate_binary_structure(rank: int, connectivity: int) -> Array:
    """The 3 x 3 x ... neighbours that differ on at most `connectivity` axes, as a NumPy array."""
    steps = numpy.abs(numpy.indices((3,) * max(rank, 0)) - 1).sum(0)
    return numpy.asarray(steps <= max(connectivity, 1))


def iterate_structure(structure: Any, iterations: int, origin: Origin | None = None) -> Any:
    """The structure whose one step is `iterations` steps of this one. Given an origin, also its origin."""
    members = on_host(structure)
    if iterations < 2:
        return members.copy()
    seed = numpy.zeros([iterations * (size - 1) + 1 for size in members.shape], bool)
    corner = [(iterations - 1) * (size // 2) for size in members.shape]
    seed[tuple(slice(at, at + size) for at, size in zip(corner, members.shape, strict=True))] = members != 0
    grown = binary_dilation(seed, members, iterations - 1)
    if origin is None:
        return grown
    return grown, [iterations * each for each in for_each_axis("origin", origin, members.ndim)]


def _members(structure: Any, axes: Sequence[int]) -> Array:
    return generate_binary_structure(len(axes), 1) if structure is None else on_host(structure).astype(bool)


def _taps(
    members: Array, origin: Origin, axes: Sequence[int], ndim: int, *, reflect: bool, negate: bool
) -> Array:
    placement = (tuple(origins(origin, len(axes))), tuple(axes), ndim, reflect, negate)
    # Working them out takes longer than a GPU takes to filter a picture.
    make = _kept_taps if members.size <= _MOST_KEPT_MEMBERS else _made_taps
    return make(members.tobytes(), members.shape, *placement)


def _made_taps(
    flags: bytes,
    shape: Shape,
    origin: Sequence[int],
    axes: Sequence[int],
    ndim: int,
    reflect: bool,
    negate: bool,
) -> Array:
    members, shifts = numpy.frombuffer(flags, bool).reshape(shape), origin
    if reflect:
        members, shifts = numpy.flip(members), reflected(shifts, members.shape)
    center = centers(members, shifts, axes, ndim)
    if not all(-size <= at < size for at, size in zip(center, members.shape, strict=True)):
        raise IndexError(f"the origin {origin} is outside a structure of shape {members.shape}")
    rows = offsets(members, center, axes, ndim)
    return numpy.concatenate([rows, numpy.full((len(rows), 1), negate, "int32")], axis=1)


_MOST_KEPT_MEMBERS = 4096
_kept_taps = functools.lru_cache(maxsize=64)(_made_taps)


def _run(
    input: Array, taps: Array, rule: str, iterations: int, mask: Any, output: Any, border_value: Any
) -> Array:
    input, library = real_array(input)
    try:
        iterations = min(max(operator.index(iterations), 0), 2**63)
    except TypeError:
        raise TypeError(f"iterations parameter should be an integer, not {iterations!r}") from None
    if mask is not None:
        mask = nonzero(real_array(mask, input)[0])
        if mask.shape != input.shape:
            raise RuntimeError(f"`mask` has shape {tuple(mask.shape)}, but `input` has {tuple(input.shape)}")
    # SciPy takes an array here, and ignores a type.
    destination = Output(output if find_library(output) else None, input, "bool")
    if "complex" in destination.dtype:
        raise TypeError("Complex output type not supported")
    if 0 in input.shape:
        return destination.take(library.full(input, tuple(input.shape), 0, "bool"))
    result, settled = _BINARY(
        nonzero(input),
        beside(input, library, taps) if len(taps) else None,
        mask,
        shape=lattice(input),
        rule=json.dumps(rule),
        iterations=str(iterations),
        border=bool(border_value),
    )
    # With the center among the taps the steps go one way, so there is no need to wait and see.
    if iterations == 0 and taps.any(axis=1).all() and not on_host(settled)[0]:
        raise ValueError("the steps never settle; give the structure its center, or set `iterations`")
    return destination.take(library.view(result, "bool"))


def _apply(rule: str, input: Any, structure: Any, origin: Origin, axes: Axes, *others: Any) -> Array:
    input, _ = real_array(input)
    axes = chosen_axes(axes, input.ndim)
    taps = _taps(_members(structure, axes), origin, axes, input.ndim, reflect=rule != "erode", negate=False)
    return _run(input, taps, rule, *others)


def binary_erosion(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: Origin = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Keeps the elements around which the whole structure is set.

    Args:
        input: The mask.
        structure: By default, the neighbours along each axis.
        iterations: The steps. Below 1, as many as change something.
        mask: The elements that may change.
        output: An array for the result, which may be `input`.
        border_value: Whether what lies outside the array is set.
        origin: Moves the structure's center from its middle.
        brute_force: Has no effect, as it has none on SciPy's results.
        axes: The axes that the structure has. The others are a batch.
    """
    return _apply("erode", input, structure, origin, axes, iterations, mask, output, border_value)


def binary_dilation(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: Origin = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Sets the structure around each element that is set. The arguments are those of `binary_erosion`."""
    return _apply("dilate", input, structure, origin, axes, iterations, mask, output, border_value)


def binary_opening(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Any = None,
    origin: Origin = 0,
    mask: Any = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Erosions, and then as many dilations."""
    eroded = binary_erosion(input, structure, iterations, mask, None, border_value, origin, axes=axes)
    return binary_dilation(eroded, structure, iterations, mask, output, border_value, origin, axes=axes)


def binary_closing(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Any = None,
    origin: Origin = 0,
    mask: Any = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Dilations, and then as many erosions."""
    dilated = binary_dilation(input, structure, iterations, mask, None, border_value, origin, axes=axes)
    return binary_erosion(dilated, structure, iterations, mask, output, border_value, origin, axes=axes)


def binary_propagation(
    input: Any,
    structure: Any = None,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: Origin = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Dilates within `mask` until nothing changes."""
    return binary_dilation(input, structure, 0, mask, output, border_value, origin, axes=axes)


def binary_fill_holes(
    input: Any, structure: Any = None, output: Any = None, origin: Origin = 0, *, axes: Axes = None
) -> Any:
    """Sets the zeros from which no path of zeros leads to the border. With an `output`, it returns None."""
    result = _apply("fill_holes", input, structure, origin, axes, 0, None, output, 1)
    return None if find_library(output) else result


def binary_hit_or_miss(
    input: Any,
    structure1: Any = None,
    structure2: Any = None,
    output: Any = None,
    origin1: Origin = 0,
    origin2: Origin | None = None,
    *,
    axes: Axes = None,
) -> Any:
    """The elements around which all of `structure1` is set, and none of `structure2`.

    That is by default the complement of `structure1`. With an `output`, it returns None.
    """
    input, _ = real_array(input)
    axes = chosen_axes(axes, input.ndim)
    hit = _members(structure1, axes)
    miss = numpy.asarray(~hit) if structure2 is None else _members(structure2, axes)
    taps = [
        _taps(hit, origin1, axes, input.ndim, reflect=False, negate=False),
        _taps(miss, origin1 if origin2 is None else origin2, axes, input.ndim, reflect=False, negate=True),
    ]
    result = _run(input, numpy.concatenate(taps), "erode", 1, None, output, 0)
    return None if find_library(output) else result
