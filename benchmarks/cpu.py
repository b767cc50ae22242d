"""Runs SmolLM2-135M-Instruct on the CPU beside transformers: speed, memory, and agreement in fp32."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from common import FIXTURES, Bench, Json, cpu_hardware, logprob_error, read_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
TOKENS = 64
ROUNDS = 5


def transformers_times(dtype: str) -> Json:
    """One run after a short one to warm up."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()
    with torch.inference_mode():
        for context, tokens in ((32, 4), (CONTEXT, TOKENS)):
            start = time.perf_counter()
            output = model(torch.randint(model.config.vocab_size, (1, context)), logits_to_keep=1)
            middle = time.perf_counter()
            for _ in range(tokens):
                output = model(output.logits.argmax(-1), past_key_values=output.past_key_values)
    return {"prefill_ms": (middle - start) * 1e3, "decode_ms": (time.perf_counter() - middle) * 1e3 / TOKENS}


def memory(bench: Bench) -> Json:
    """The peak resident size of `raddle run`, mapped weights included, beside the size of the weights."""
    from huggingface_hub import hf_hub_download

    prompt, count = " loom" * (CONTEXT - TOKENS), f"--max-tokens={TOKENS}"
    command = [str(bench.raddle), "run", MODEL, prompt, "--raw", "--device=cpu", count, "--ignore-eos"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        raise RuntimeError(f"{command[:3]} failed")
    weights = Path(hf_hub_download(MODEL, "model.safetensors")).stat().st_size
    return {"peak_mb": usage.ru_maxrss * 1024 / 1e6, "weights_mb": weights / 1e6}


def main() -> None:
    """Writes cpu.json."""
    bench = Bench.from_arguments(Bench.parser(__doc__).parse_args())
    # First, since a child's peak starts from its parent's size, and PyTorch is not loaded yet.
    used = memory(bench)
    models: dict[object, Path] = {path.parent: path for path in sorted(FIXTURES.glob("*/expected.json"))}
    models[MODEL] = FIXTURES / "smollm2-135m.json"
    errors = {
        Path(str(model)).name: logprob_error(bench, model, read_json(path), "--device=cpu")
        for model, path in models.items()
    }

    runs: dict[str, list[Json]] = {"raddle": [], "transformers bf16": [], "transformers f32": []}
    for _ in range(ROUNDS):
        runs["raddle"].append(
            bench.json(
                "bench", MODEL, f"--context={CONTEXT}", f"--tokens={TOKENS}", "--runs=1", "--device=cpu"
            )
        )
        runs["transformers bf16"].append(transformers_times("bfloat16"))
        runs["transformers f32"].append(transformers_times("float32"))
    times = {
        name: {key: statistics.median(run[key] for run in own) for key in ("prefill_ms", "decode_ms")}
        for name, own in runs.items()
    }
    floor_ms = min(run["floor_ms"] for run in runs["raddle"])
    bench.save(
        "cpu",
        cpu_hardware(),
        {"context": CONTEXT, "times": times, "floor_ms": floor_ms, **used, "logprob_errors": errors},
    )


if __name__ == "__main__":
    main()
