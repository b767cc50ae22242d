"""Times a decode step of many sequences on the 7B shape, beside cuBLAS on its matrix products alone."""

import statistics

import torch
from common import SHAPES, Bench, Json, gpu_hardware, read_json

SHAPE = SHAPES / "qwen2.5-7b"
BATCHES = (8, 32, 128, 256)
CONTEXT = 256


def weights() -> list[torch.Tensor]:
    """Every matrix of a step. Those that share an input are joined, which suits cuBLAS best."""
    config = read_json(SHAPE / "config.json")
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = [(hidden + 2 * kv_width, hidden), (hidden, hidden), (2 * ffn, hidden), (hidden, ffn)]
    shapes = layer * config["num_hidden_layers"] + [(config["vocab_size"], hidden)]
    return [
        torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(shape[1] ** -0.5) for shape in shapes
    ]


def cublas_ms(matrices: list[torch.Tensor], batch: int) -> float:
    """The median device time of all products in one graph."""
    widths = {matrix.shape[1] for matrix in matrices}
    inputs = {width: torch.randn(batch, width, dtype=torch.bfloat16, device="cuda") for width in widths}

    def step() -> None:
        for matrix in matrices:
            torch.nn.functional.linear(inputs[matrix.shape[1]], matrix)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(65)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return float(
        statistics.median(start.elapsed_time(end) for start, end in zip(marks, marks[1:], strict=False))
    )


def measure(bench: Bench, matrices: list[torch.Tensor], batch: int) -> Json:
    """Raddle, and then cuBLAS."""
    flags = ["--random-weights", f"--context={CONTEXT}", f"--batch={batch}", "--runs=1", "--device=cuda"]
    return {
        "batch": batch,
        "decode_ms": bench.json("bench", SHAPE, *flags)["decode_ms"],
        "cublas_ms": cublas_ms(matrices, batch),
    }


def main() -> None:
    """Writes batched.json."""
    bench, matrices = Bench.from_arguments(Bench.parser(__doc__).parse_args()), weights()
    rows = [measure(bench, matrices, batch) for batch in BATCHES]
    bench.save("batched", gpu_hardware(), {"torch": torch.__version__, "context": CONTEXT, "rows": rows})


if __name__ == "__main__":
    main()
