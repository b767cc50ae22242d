"""A batch of transport problems, checked and solved."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from raddle._arraylike import as_reals, on_host
from raddle._arrays import Array, dtype_name
from raddle._attributes import Json, number
from raddle._operator import Operator

_SETTINGS = {"settings": Json}
_POTENTIALS = {"log_u": "log_u", "log_v": "log_v", "costs": "M"}
_SOLVE = Operator("sinkhorn", {"a": "a", "b": "b", "costs": "M"}, _SETTINGS)
_PLAN = Operator("sinkhorn_plan", _POTENTIALS, _SETTINGS)
_ADJOINT = Operator(
    "sinkhorn_adjoint", {**_POTENTIALS, "row_means": "row_means", "column_means": "column_means"}, _SETTINGS
)


def _detached(array: Array) -> Array:
    return array.detach() if hasattr(array, "detach") else array


class Solution:
    """`a`, `b` and `matrices` keep their place in PyTorch's graph. The results are detached batches."""

    def __init__(
        self,
        name: str,
        a: Any,
        b: Any,
        matrices: Mapping[str, Any],
        reg: float,
        iterations: int,
        threshold: float,
    ) -> None:
        (a, b, *self.matrices), self.library = as_reals(name, a=a, b=b, **matrices)
        for argument, matrix in zip(matrices, self.matrices, strict=True):
            if matrix.ndim != 2 or 0 in matrix.shape:
                raise ValueError(
                    f"{name}: `{argument}` has shape {tuple(matrix.shape)}, but must be a matrix"
                )
        self.grids = [tuple(matrix.shape[side] for matrix in self.matrices) for side in (0, 1)]
        a, b = self._masses(name, "a", a, self.grids[0]), self._masses(name, "b", b, self.grids[1])
        batches = {len(masses) for masses in (a, b) if masses.ndim > len(self.matrices)}
        if len(batches) > 1 or 0 in batches:
            raise ValueError(
                f"{name}: `a` and `b` are batches of {len(a)} and {len(b)}, but must be as many, and not none"
            )
        self.is_batch, batch = bool(batches), max(batches, default=1)
        self.a, self.b = (
            self.library.xp.broadcast_to(masses, (batch, *grid)).reshape(batch, -1)
            for masses, grid in zip((a, b), self.grids, strict=True)
        )
        most = int(number(f"{name}: `numItermax`", iterations, int, 1, math.inf))
        self.reg, self.threshold, self._most = float(reg), float(threshold), min(most, 2**31 - 1)
        rows = [_detached(matrix).reshape(-1) for matrix in self.matrices]
        self._costs = rows[0] if len(rows) == 1 else self.library.xp.concatenate(rows)

        results = _SOLVE(
            _detached(self.a), _detached(self.b), self._costs, settings=self._settings(self.threshold)
        )
        self.log_u, self.log_v, self.cost, self.error, self.iterations = results
        self.worst_error = float(on_host(self.error).max())
        if math.isnan(self.worst_error):
            raise ValueError(
                f"{name}: a mass is negative or NaN, a cost is NaN, or some mass has nowhere to go"
            )

    def _masses(self, name: str, argument: str, masses: Array, grid: tuple[int, ...]) -> Array:
        if tuple(masses.shape) == (0,):
            return self.library.full(self.matrices[0], grid, 1 / math.prod(grid), dtype_name(masses.dtype))
        if grid not in (tuple(masses.shape), tuple(masses.shape[1:])):
            raise ValueError(
                f"{name}: `{argument}` has shape {tuple(masses.shape)}, but the costs need {grid}, "
                "with an optional batch axis first"
            )
        return masses

    def _settings(self, threshold: float) -> str:
        axes = [list(matrix.shape) for matrix in self.matrices]
        return json.dumps(
            {"axes": axes, "reg": repr(self.reg), "iterations": self._most, "threshold": repr(threshold)}
        )

    def plan(self) -> Array:
        return _PLAN(self.log_u, self.log_v, self._costs, settings=self._settings(self.threshold))

    def adjoint(self, means: Sequence[Array | None] = (None, None)) -> tuple[Array, Array]:
        """The gradients in the masses of the cost, or of a function with these row and column means."""
        # No iteration moves by less than its rounding.
        threshold = max(self.threshold, 16 * float(numpy.finfo(dtype_name(self.cost.dtype)).eps))
        return _ADJOINT(self.log_u, self.log_v, self._costs, *means, settings=self._settings(threshold))

    def unbatched(self, array: Array) -> Array:
        return array if self.is_batch else array[0]

    def report(self) -> dict[str, Any]:
        """POT's `log`, with only the last error, and whether each problem converged."""
        log_u, log_v = (
            self.unbatched(potentials.reshape(-1, *grid))
            for potentials, grid in zip((self.log_u, self.log_v), self.grids, strict=True)
        )
        with numpy.errstate(over="ignore"):
            u, v = self.library.xp.exp(log_u), self.library.xp.exp(log_v)
        return {
            "converged": self.unbatched(on_host(self.error) < self.threshold).tolist(),
            "err": [self.unbatched(self.error)],
            "niter": self.unbatched(on_host(self.iterations) - 1).tolist(),
            "log_u": log_u,
            "log_v": log_v,
            "u": u,
            "v": v,
        }
