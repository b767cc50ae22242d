"""GTR at 640 x 640 beside libreyolo's model in PyTorch, with seeded weights: the errors and the times.

On a GPU the peer runs in f16, with fla-core, compiled and replayed from a graph. `RADDLE_LIBREYOLO` names the
package's folder if scripts/test has not installed it.
"""

import importlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from common import ROOT, Bench, Json, hardware
from turns import wall_ms

from raddle.vision import Detector

sys.path.append(str(ROOT / "tests/python"))
seeded_gtr = importlib.import_module("seeded_gtr")

SIDE = 640


def graphed(model: torch.nn.Module, batch: torch.Tensor) -> Callable[[], object]:
    """The peer at its fastest."""
    # Without it, libreyolo would quietly take a loop over the tokens.
    importlib.import_module("fla.ops.gla")
    torch.backends.cudnn.benchmark = True
    compiled, batch = torch.compile(model.cuda().half()), batch.half()
    for _ in range(3):
        compiled(batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        compiled(batch)
    # The graph holds only the addresses of the weights and the input.
    return lambda: (graph.replay(), compiled, batch)


@torch.no_grad()
def measure(size: str, device: str, with_peer: bool) -> Json:
    """From the normalized tensor to the logits and the boxes, on the same device."""
    model, batch = seeded_gtr.seeded_model(size, SIDE), torch.randn(1, 3, SIDE, SIDE)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), Path(folder, "gtr.pth"))
        detector = Detector(folder, device)
    maps, _, boxes = seeded_gtr.reference(model, batch)
    pairs = zip(detector.features(batch), maps, strict=True)
    errors = {
        "feature_error": max(float((got - exact).abs().max() / exact.abs().max()) for got, exact in pairs),
        "box_error": float(torch.cdist(boxes, detector(batch)[1], p=torch.inf).amin(dim=2).max()),
    }
    batch = batch.to(device)
    calls: dict[str, Callable[[], object]] = {"raddle": lambda: detector(batch)}
    if with_peer:
        calls["peer"] = graphed(model, batch) if batch.is_cuda else lambda: model(batch)
    return {"size": size, "ms": wall_ms(calls, repeats=50 if batch.is_cuda else 1), **errors}


def main() -> None:
    """Writes detection_cpu.json or detection_cuda.json."""
    parser = Bench.parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    arguments = parser.parse_args()
    # Compiling the peer takes minutes, so on a GPU only L has one.
    rows = [measure(size, arguments.device, arguments.device == "cpu" or size == "l") for size in "smlx"]
    results = {"torch": torch.__version__, "rows": rows}
    Bench.from_arguments(arguments).save(f"detection_{arguments.device}", hardware(arguments.device), results)


if __name__ == "__main__":
    main()
