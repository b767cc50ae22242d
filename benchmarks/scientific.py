"""Morphology, Bessel functions, transport and BLEU beside their originals, whose results they must give.

The Python package, SciPy and POT must be installed, and for a GPU CuPy.
"""

import functools
import importlib
import json
import os
from typing import Any

import numpy
import ot
import scipy.special
import torch
from common import FIXTURES, Bench, Json, hardware
from turns import wall_ms

from raddle import metrics, ndimage, special, transport

# POT starts JAX if it is installed, which would take most of the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
RANDOM = numpy.random.default_rng(0)


def morphology(on_gpu: bool) -> list[Json]:
    """One picture and a batch of volumes. The peers' distance transforms take a batch in a loop."""
    peer = importlib.import_module("cupyx.scipy.ndimage" if on_gpu else "scipy.ndimage")
    place = importlib.import_module("cupy").asarray if on_gpu else numpy.asarray
    rows = []
    for shape in [(4096, 4096), (8, 128, 128, 128)]:
        noise, batch = place(RANDOM.random(shape, "float32")), (1,) * (len(shape) == 4)
        rank = len(shape) - len(batch)
        cross = ndimage.generate_binary_structure(rank, 1).reshape(batch + (3,) * rank)
        calls: dict[str, tuple[Any, Json]] = {
            "grey_erosion": (noise, {"size": batch + (7,) * rank}),
            "binary_dilation": (noise < 0.01, {"structure": cross, "iterations": 5, "brute_force": on_gpu}),
            "distance_transform_edt": (noise > 0.01, {}),
        }
        for name, (array, options) in calls.items():
            ours = functools.partial(
                getattr(ndimage, name),
                array,
                axes=range(len(batch), len(shape)) if not options else None,
                **options,
            )
            placed = {key: place(value) if key == "structure" else value for key, value in options.items()}
            parts = array if batch and not options else [array]

            def theirs(name: str = name, parts: Any = parts, placed: Json = placed) -> list[Any]:
                return [getattr(peer, name)(part, **placed) for part in parts]

            if abs(ours().reshape(len(parts), -1)[-1].astype(float) - theirs()[-1].reshape(-1)).max() > 1e-6:
                raise RuntimeError(f"{name} of {shape} differs from {peer.__name__}")
            rows.append(
                {
                    "call": name,
                    "shape": shape,
                    **wall_ms({"ms": ours, "peer_ms": theirs}, 5, 10 if on_gpu else 1),
                }
            )
    return rows


def past_two_to_the_31() -> int:
    """A pattern that repeats, whose results must repeat to the last element."""
    tile = torch.rand(64, 1024, device="cuda") > 0.05
    whole = tile.repeat(2**15 + 3, 1)
    for call in (
        ndimage.binary_erosion,
        functools.partial(ndimage.minimum_filter, size=3),
        ndimage.distance_transform_cdt,
    ):
        if not torch.equal(call(whole)[-128:], call(tile.repeat(3, 1))[-128:]):
            raise RuntimeError(f"{call} is wrong past 2^31 elements")
    return int(whole.numel())


def bessel(device: str) -> Json:
    """The error on mpmath's stored values, and the time for random orders and arguments under 150."""
    v, x, *wanted = torch.tensor(
        json.loads((FIXTURES / "bessel.json").read_text()), dtype=torch.float64, device=device
    ).T
    count = 10_000_000 if device == "cuda" else 1_000_000
    orders, arguments = RANDOM.uniform(0, 150, (2, count))
    placed = [torch.from_numpy(each).to(device) for each in (orders, arguments)]
    rows = []
    for ours, theirs, exact in zip(
        (special.log_iv, special.log_kv), (scipy.special.ive, scipy.special.kve), wanted, strict=True
    ):
        error = ((ours(v, x) - exact).abs() / torch.maximum(exact.abs(), v / 100).clamp(min=1)).max()
        times = wall_ms({"ms": functools.partial(ours, *placed)})
        # SciPy takes seconds, so a tenth of the values stand for all.
        tenth = functools.partial(theirs, orders[: count // 10], arguments[: count // 10])
        rows.append(
            {
                "call": ours.__name__,
                "error": float(error),
                **times,
                "peer_ms": 10 * wall_ms({"ms": tenth}, 1)["ms"],
            }
        )
    return {"values": count, "points": len(v), "rows": rows}


def sinkhorn(device: str) -> list[Json]:
    """200 iterations between random points in the unit square, beside POT's default method."""
    rows = []
    for points in (256, 1024, 4096) if device == "cuda" else (256, 1024):
        for dtype in (torch.float32, torch.float64):
            costs = torch.cdist(*torch.rand(2, points, 2, dtype=dtype, device=device)) ** 2
            masses = costs.new_full((points,), 1 / points)
            ours, theirs = (
                functools.partial(
                    module.sinkhorn, masses, masses, costs, 0.05, numItermax=200, stopThr=0, warn=False
                )
                for module in (transport, ot)
            )
            error = float((ours() - theirs()).abs().max() / theirs().max())
            name = str(dtype).removeprefix("torch.")
            rows.append(
                {
                    "points": points,
                    "dtype": name,
                    "error": error,
                    **wall_ms({"ms": ours, "peer_ms": theirs}, 5),
                }
            )
    return rows


def bleu_ms(device: str) -> float:
    """256 sentences of 1,024 tokens, with a fifth of the tokens changed."""
    references = torch.from_numpy(RANDOM.zipf(1.3, (256, 1, 1024)) % 50_000).to(device)
    hypotheses = references[:, 0] + (torch.rand(256, 1024, device=device) < 0.2)
    return wall_ms({"ms": lambda: metrics.sentence_bleu(references, hypotheses, pad_id=-1)}, repeats=10)["ms"]


def main() -> None:
    """Writes scientific_cpu.json or scientific_cuda.json."""
    parser = Bench.parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    results = {"scipy": scipy.__version__, "pot": ot.__version__, "morphology": morphology(device == "cuda")}
    results |= {"bessel": bessel(device), "sinkhorn": sinkhorn(device), "bleu_ms": bleu_ms(device)}
    results |= {"largest_array": past_two_to_the_31()} if device == "cuda" else {}
    Bench.from_arguments(arguments).save(f"scientific_{device}", hardware(device), results)


if __name__ == "__main__":
    main()
