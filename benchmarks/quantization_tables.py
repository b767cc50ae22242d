"""The tables of docs/quantization.md and docs/quantized-kernels.md."""

from common import Json
from table_parts import origin, result, table


def quality(row: Json, base: Json) -> list[str]:
    """The size, the perplexity and its rise over that of `base`."""
    rise = row["perplexity"] / base["perplexity"] - 1
    return [f"{row['step_mb']:.0f}", f"{row['perplexity']:.2f}", "" if row is base else f"{rise:+.1%}"]


def quantization_quality() -> str:
    """Each format beside bf16."""
    data = result("quantization")
    base, speeds = data["bf16"], result("cpu_quantized")
    rows = [["bf16", "", "", "", *quality(base, base), ""]]
    for row in data["rows"]:
        activations = "" if row["activations"] == "none" else f"`{row['activations']}`"
        settings = [f"`{row['format']}`", row["group"], "yes" if row["calibrated"] else "", activations]
        label = row["format"] + ("" if row["group"] == 128 else f" in groups of {row['group']}")
        speed = None if activations else speeds["rows"].get(label)
        rows.append([*settings, *quality(row, base), f"{speed['decode']:.0f}" if speed else ""])
    calibration = next(row["saved"]["calibration_tokens"] for row in data["rows"] if row["calibrated"])
    note = (
        f"SmolLM2-135M-Instruct on the CPU, where its quantized forms have an `int8` head. The text is "
        f"{base['tokens']:,} tokens of news from gensim's Lee corpus in windows of {data['context']}, and "
        f"{calibration:,} tokens of other articles calibrate. {origin(data)} "
        f"Decode is from [the CPU's page](cpu.md#speed)."
    )
    header = "Format | Group | Calibrated | Activations | MB a step | Perplexity | Rise | Decode, tokens/s"
    return table(header, rows, note)


def quantization_peer() -> str:
    """llama.cpp's formats beside its bf16."""
    peers = result("quantization")["llama_cpp"]
    rows = ([row["format"], *quality(row, peers[0])] for row in peers)
    return table("llama.cpp | MB of file | Perplexity | Rise", rows, "The same model, text and windows.")


def quantization_memory() -> str:
    """What loading takes."""
    data = result("quantization")
    peaks = data["peak_anonymous_mb"]
    return (
        f"On the CPU, SmolLM2-135M's {data['bf16']['step_mb']:.0f} MB of bf16 load and run in at most "
        f"{peaks['int8']:.0f} MB of anonymous memory as `int8`, and {peaks['int4']:.0f} MB as `int4`. "
        f"{peaks['bf16']:.0f} MB of that is needed without quantizing.\n"
    )


def quantized_models() -> str:
    """The 7B shape in each format."""
    data = result("quantized_models")
    rows = (
        (
            row["model"],
            f"{row['prefill_ms']:.1f}",
            f"{row['decode_ms']:.3f}",
            f"{row['floor_ms'] / row['decode_ms']:.1%}",
        )
        for row in data["rows"]
    )
    return table("7B shape | Prefill, ms | Step, ms | Of its floor", rows, origin(data))


def quantized_layers() -> str:
    """One matrix in each format, beside cuBLAS."""
    data = result("quantized_layers")
    lines: dict[tuple[str, str, str], dict[int, str]] = {}
    for row in data["rows"]:
        name = (row["shape"].replace("x", " × "), f"`{row['format']}`", row["activations"] or "")
        lines.setdefault(name, {})[row["rows"]] = f"{row['cublas_us'] / row['us']:.2f}"
    counts = sorted({row["rows"] for row in data["rows"]})
    rows = ([*name, *(ratios.get(count, "") for count in counts)] for name, ratios in lines.items())
    header = f"Weights | Format | Activations | Rows: {' | '.join(map(str, counts))}"
    return table(header, rows, f"{origin(data)} PyTorch {data['torch']}.")


TABLES = (quantization_quality, quantization_peer, quantization_memory, quantized_models, quantized_layers)
