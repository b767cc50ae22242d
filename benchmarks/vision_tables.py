"""The tables of convolution and of the detector."""

from common import Json
from table_parts import origin, result, table


def detection_cpu() -> str:
    """Each size beside libreyolo."""
    data = result("detection_cpu")
    rows = (
        (f"GTR-{row['size'].upper()}", f"{row['ms']['raddle']:.0f}", f"{row['ms']['peer']:.0f}")
        + (
            f"{row['ms']['peer'] / row['ms']['raddle']:.2f}",
            f"{row['feature_error']:.0e}",
            f"{row['box_error']:.0e}",
        )
        for row in data["rows"]
    )
    note = f"One picture of 640 × 640 in f32, against PyTorch {data['torch']}. {origin(data)}"
    return table("Model | Raddle, ms | libreyolo, ms | Speed-up | Error of features | Of boxes", rows, note)


def detection_cuda() -> str:
    """The same on a GPU, where not every size has a peer."""
    data = result("detection_cuda")

    def cells(row: Json) -> list[str]:
        ours, peer = row["ms"]["raddle"], row["ms"].get("peer")
        beside = [f"{peer:.2f}", f"{peer / ours:.2f}"] if peer else ["", ""]
        return [f"GTR-{row['size'].upper()}", f"{ours:.2f}", *beside, f"{row['feature_error']:.0e}"]

    note = f"In f16, against PyTorch {data['torch']} with fla-core, compiled and in a graph. {origin(data)}"
    header = "Model | Raddle, ms | libreyolo, ms | Speed-up | Error of features"
    return table(header, map(cells, data["rows"]), note)


def convolution() -> str:
    """Im2win's layers and InceptionNeXt's mixers, in both layouts."""
    data = result("convolution")
    named = [
        ("{0} × {1}² to {2}, {3} × {3}, stride {4}".format(*row["layer"]), row) for row in data["layers"]
    ]
    named += [(f"Mixer, {row['channels']} × {row['side']}²", row) for row in data["mixers"]]
    ways = ("raddle_last", "peer_last", "raddle_first", "peer_first")
    rows = (
        (name, *(f"{row['ms'][way] * 1e3:.0f}" for way in ways), f"{row['speed_up']:.2f}")
        for name, row in named
    )
    means = data["geometric_means"]
    note = (
        f"Batch {data['batch']} in f16. The geometric mean is {means['layers']:.2f} for the layers and "
        f"{means['mixers']:.2f} for the mixers. {origin(data)}"
    )
    return table("µs | Channels last | PyTorch | Channels first | PyTorch | Speed-up", rows, note)


TABLES = (detection_cpu, detection_cuda, convolution)
