"""The minimum or the maximum over a neighbourhood, of which all grey morphology is made."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy

from raddle._arraylike import as_array, cast, on_host
from raddle._arrays import Array, Library, dtype_name
from raddle._attributes import Json, as_real
from raddle._operator import Operator
from raddle.ndimage._arguments import (
    Axes,
    Origin,
    beside,
    centers,
    chosen_axes,
    for_each_axis,
    lattice,
    offsets,
    origins,
    real_array,
    reflected,
)

Modes = str | Sequence[str]

_SHARED = {"shape": Json, "constant": Json, "maximum": bool}
_BOX = Operator("box_extremum", {"input": "input"}, {**_SHARED, "windows": Json}, batch="elements")
_FOOTPRINT = Operator(
    "grey_extremum",
    {"input": "input", "taps": "footprint", "heights": "structure"},
    {**_SHARED, "mode": Json, "widen": bool},
    batch="elements",
)
_MODES = {mode: mode for mode in ("reflect", "constant", "nearest", "mirror", "wrap")}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}


def _mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is not one of {', '.join(_MODES)}")
    return _MODES[mode]


def _require_inside(center: Sequence[int], sizes: Sequence[int]) -> None:
    if not all(0 <= at < size for at, size in zip(center, sizes, strict=True)):
        raise ValueError(f"invalid origin: it is outside a neighbourhood of shape {tuple(sizes)}")


@functools.lru_cache(maxsize=256)
def _windows(ndim: int, *filtered: tuple[int, int, int, str]) -> str:
    """The attribute of a box, from the axis, size, origin and mode of each side."""
    windows = [{"size": 1, "before": 0, "mode": "nearest"}] * max(ndim, 1)
    for axis, size, origin, mode in filtered:
        if size > 1:
            _require_inside([size // 2 + origin], [size])
            windows[axis] = {"size": size, "before": size // 2 + origin, "mode": mode}
    return json.dumps(windows)


def grey_array(input: Any) -> Array:
    input, _ = real_array(input)
    if (name := dtype_name(input.dtype)) not in ("bool", *_BOX.inputs[0].dtypes):
        raise RuntimeError(f"data type not supported: `input` is {name}")
    return input


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """A box with `sizes`, or else `members`, which may have `heights`."""

    sizes: list[int]
    members: Array | None
    heights: Array | None
    mode: Modes
    cval: float
    origin: list[int]
    axes: tuple[int, ...]

    @staticmethod
    def of(
        input: Array,
        size: Any,
        footprint: Any,
        structure: Any,
        mode: Modes,
        cval: float,
        origin: Origin,
        axes: Axes,
    ) -> "Neighbourhood":
        if size is None and footprint is None and structure is None:
            raise ValueError("size, footprint, or structure must be specified")
        if size is not None and footprint is not None:
            warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
        axes = chosen_axes(axes, input.ndim)
        members = None if footprint is None else on_host(footprint).astype(bool)
        heights = None if structure is None else on_host(structure).astype("float64")
        if heights is not None:
            members = numpy.ones(heights.shape, bool) if members is None else members
            if members.shape != heights.shape:
                raise RuntimeError(
                    f"`structure` has shape {heights.shape}, but `footprint` has {members.shape}"
                )
        elif members is not None and members.size and members.all():
            size, members = members.shape, None
        if members is not None and not members.any():
            raise ValueError("All-zero footprint is not supported.")
        sizes = for_each_axis("size", size, len(axes)) if members is None else members.shape
        return Neighbourhood(
            list(map(int, sizes)), members, heights, mode, cval, origins(origin, len(axes)), axes
        )

    def minimum(self, input: Array, dtype: str, *, is_result: bool = True) -> Array:
        """The minimum less the heights, as `dtype`."""
        return self._extremum(input, dtype, False, is_result)

    def maximum(self, input: Array, dtype: str, *, is_result: bool = True) -> Array:
        """The maximum plus the heights, as `dtype`."""
        return self._extremum(input, dtype, True, is_result)

    def reversed(self) -> "Neighbourhood":
        """The same as a dilation reads it."""
        members, heights = (None if it is None else numpy.flip(it) for it in (self.members, self.heights))
        return dataclasses.replace(
            self, members=members, heights=heights, origin=reflected(self.origin, self.sizes)
        )

    def _extremum(self, input: Array, dtype: str, maximum: bool, is_result: bool) -> Array:
        input, library = as_array(input)
        own = dtype_name(input.dtype)
        attributes = {"shape": lattice(input), "constant": as_real(self.cval), "maximum": maximum}
        numbers = library.view(input, "uint8") if own == "bool" else input
        filtered = self._over_box if self.members is None else self._over_members
        result = filtered(numbers, library, own != dtype, attributes)
        if own == "bool" == dtype:
            # Heights take SciPy's bools past 1, and its next step reads them so.
            if is_result and (self.heights is not None or self.cval not in (0, 1)):
                return as_array(result != 0)[0]
            return library.view(result, "bool")
        return cast(result, dtype)

    def _over_box(self, input: Array, _: Library, is_cast: bool, attributes: dict[str, Any]) -> Array:
        modes = list(map(_mode, for_each_axis("mode", self.mode, len(self.axes))))
        windows = _windows(input.ndim, *zip(self.axes, self.sizes, self.origin, modes, strict=True))
        if is_cast and "constant" in modes and self.cval != 0:
            # The output's type may hold a constant that the input's cannot.
            input = cast(input, "float64")
        return input if 0 in input.shape else _BOX(input, windows=windows, **attributes)

    def _over_members(
        self, input: Array, library: Library, is_cast: bool, attributes: dict[str, Any]
    ) -> Array:
        center = centers(self.members, self.origin, self.axes, input.ndim)
        _require_inside(center, self.sizes)
        if numpy.iterable(self.mode) and not isinstance(self.mode, str):
            raise RuntimeError("A sequence of modes is not supported for non-separable footprints")
        mode, heights = json.dumps(_mode(self.mode)), None
        if 0 in input.shape:
            return input
        if self.heights is not None:
            heights = beside(
                input, library, self.heights[self.members] * (1 if attributes["maximum"] else -1)
            )
        taps = beside(input, library, offsets(self.members, center, self.axes, input.ndim))
        return _FOOTPRINT(
            input, taps, heights, mode=mode, widen=is_cast and heights is not None, **attributes
        )
