"""Times `raddle run` from process start to first token on a GPU, and watches the memory that it takes.

The checkpoints are seeded and saved by transformers, with a tokenizer as large as the real one. The same run
holds both shapes to transformers in fp32, which the small test checkpoints cannot do for full-size kernels.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SHAPES, Bench, Json, capture, gpu_hardware, query_gpu, read_json

FULL_SIZE = Path(__file__).with_name("full_size.py")
MIB = 1 << 20
PROMPT = "Describe how a loom turns thread into cloth."


def first_token_seconds(bench: Bench, folder: Path, cache: Path) -> float:
    """Until the first byte of the answer arrives."""
    command = [
        str(bench.raddle),
        "run",
        str(folder),
        PROMPT,
        "--device=cuda",
        "--max-tokens=16",
        "--ignore-eos",
    ]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"RADDLE_CACHE_DIR": str(cache)}
    ) as run:
        if not (run.stdout and run.stdout.read(1)):
            raise RuntimeError(f"{command} printed nothing")
        return time.perf_counter() - start


def long_run(bench: Bench, folder: Path) -> Json:
    """The card's peak use and the error of an answer whose prompt passes a chunk and whose KV pages grow."""
    config, idle = read_json(folder / "config.json"), int(query_gpu("memory.used"))
    watch = [
        "nvidia-smi",
        "--id=0",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
        "--loop-ms=10",
    ]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            answer = bench.json(
                "run", folder, PROMPT * 160, "--device=cuda", "--max-tokens=400", "--ignore-eos"
            )
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split())) - idle
    tokens = len(answer["prompt_token_ids"]) + len(answer["token_ids"])
    kv_width = config["num_key_value_heads"] * config["hidden_size"] // config["num_attention_heads"]
    kv = tokens * config["num_hidden_layers"] * 2 * kv_width * 2 / MIB
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / MIB
    error = float(capture(sys.executable, FULL_SIZE, "compare", folder, stdin=json.dumps(answer)))
    sizes = {"peak_mib": peak, "weights_mib": weights, "kv_mib": kv, "rest_mib": peak - weights - kv}
    return {"tokens": tokens, **sizes, "logprob_error": error}


def measure(bench: Bench, shape: Path) -> Json:
    """Everything for one shape."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = Path(scratch, "model"), Path(scratch, "cache")
        capture(sys.executable, FULL_SIZE, "save", shape, folder)
        cold = first_token_seconds(bench, folder, cache)
        warm = statistics.median(first_token_seconds(bench, folder, cache) for _ in range(3))
        return {"shape": shape.name, "empty_cache_s": cold, "warm_s": warm, **long_run(bench, folder)}


def main() -> None:
    """Writes startup.json."""
    bench = Bench.from_arguments(Bench.parser(__doc__).parse_args())
    bench.save(
        "startup", gpu_hardware(), {"rows": [measure(bench, shape) for shape in sorted(SHAPES.iterdir())]}
    )


if __name__ == "__main__":
    main()
