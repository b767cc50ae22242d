"""Rewrites the tables in the README and docs from benchmarks/results. With --check, fails if any is stale."""

import re
import sys
from collections.abc import Callable

import attention_tables
import cpu_tables
import decode_tables
import engine_tables
import lab_tables
import linear_attention_tables
import product_tables
import python_tables
import quantization_tables
import scientific_tables
import vision_tables
from common import ROOT
from table_parts import origin, result, table

PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def headline() -> str:
    """Decode at one context on each kind of device."""
    speed, host = result("speed"), result("cpu")
    rows = [
        (
            f"{row['shape']} shape, {speed['card']}",
            row["decode_ms"],
            row["floor_ms"],
            row["transformers"]["compiled_decode_ms"],
        )
        for row in speed["rows"]
        if row["context"] == 2048
    ]
    ours, *peers = (times["decode_ms"] for times in host["times"].values())
    rows.append((f"SmolLM2-135M, {host['cores']} CPU cores", ours, host["floor_ms"], min(peers)))
    return table(
        "Decode, batch 1, bf16 | Tokens/s | Of the memory floor | transformers",
        (
            (name, f"{1e3 / ms:.0f}", f"{floor / ms:.0%}", f"{1e3 / peer:.0f}")
            for name, ms, floor, peer in rows
        ),
        "The context is 2,048 on the GPU, where transformers is compiled and graphed, and 512 on the CPU.",
    )


def decode() -> str:
    """Each shape and context."""
    data = result("speed")
    peers = ("compiled_decode_ms", "eager_decode_without_cudnn_ms", "eager_decode_ms")
    rows = (
        [
            row["shape"],
            row["context"],
            f"{row['decode_ms']:.3f}",
            f"{row['floor_ms']:.3f}",
            f"{row['floor_share']:.1%}",
        ]
        + [f"{row['portable_decode_ms']:.3f}", *(f"{row['transformers'][key]:.2f}" for key in peers)]
        for row in data["rows"]
    )
    header = "Decode, ms a token | Context | Raddle | Floor | Share | Portable | Compiled | Eager | Default"
    return table(
        header, rows, f"{origin(data)} PyTorch {data['torch']}, transformers {data['transformers']}."
    )


def prefill() -> str:
    """Each shape and prompt length."""
    data = result("prefill")
    times = ((row, row["prefill_ms"], row["transformers_ms"]) for row in data["rows"])
    rows = (
        (row["shape"], row["context"], f"{ours:.1f}", f"{peer:.1f}", f"{peer / ours:.2f}")
        for row, ours, peer in times
    )
    note = f"{origin(data)} PyTorch {data['torch']}, transformers {data['transformers']}."
    return table("Prefill, ms | Tokens | Raddle | transformers | Speed", rows, note)


def batched() -> str:
    """A step of many sequences, beside cuBLAS."""
    data = result("batched")
    times = ((row["batch"], row["decode_ms"], row["cublas_ms"]) for row in data["rows"])
    rows = (
        (batch, f"{ours:.2f}", f"{batch * 1e3 / ours:.0f}", f"{peer:.2f}", f"{ours / peer:.2f}")
        for batch, ours, peer in times
    )
    return table(
        "Sequences | Whole step, ms | Tokens/s | cuBLAS products alone, ms | Ratio", rows, origin(data)
    )


def serving() -> str:
    """Each concurrency over HTTP, without and with the SM split."""
    data = result("serving")
    rows = (
        [row["concurrency"], "on" if run["sm_split"] else "off", f"{row['tokens_per_s']:.0f}"]
        + [f"{row[f'first_token_{rank}_ms']:.0f}" for rank in ("median", "p99")]
        + [f"{row[f'gap_{rank}_ms']:.1f}" for rank in ("median", "p99")]
        for run in data["runs"]
        for row in run["rows"]
    )
    header = "Clients | SM split | Tokens/s | First token, median ms | p99 | Token gap, median ms | p99"
    ready = f"The server was ready in {data['runs'][0]['ready_s']:.1f} s with an empty kernel cache."
    share = f"One stream kept {data['one_stream_share_of_bench']:.1%} of the rate of `raddle bench`."
    return table(header, rows, f"{origin(data)} {ready}\n{share}")


def batch_job() -> str:
    """One job in each order."""
    data = result("batch_job")
    rows = (
        [row["order"], row["max_num_seqs"], row["prefix_misses"], row["computed_tokens"]]
        + [f"{row['seconds']:.2f}", f"{row['times_as_long_as_sorted']:.1f}"]
        for row in data["rows"]
    )
    header = "`--order` | `--max-num-seqs` | Prefixes computed | Prompt tokens computed | Seconds | Ratio"
    return table(header, rows, origin(data))


def invariance() -> str:
    """How answers change with their company."""
    data = result("invariance")
    rows = (
        (row["setting"], row["same_tokens"], f"{row['largest_logprob_change']:.4f}") for row in data["rows"]
    )
    header = (
        f"Against running alone | Same tokens, of {data['requests']} | Largest change of a log-probability"
    )
    return table(
        header,
        rows,
        f"{origin(data)} Greedy answers of {data['tokens']} tokens from three layers of SmolLM2.",
    )


def startup() -> str:
    """First-token time and GPU memory."""
    data = result("startup")
    sizes = ("peak_mib", "weights_mib", "kv_mib", "rest_mib")
    rows = (
        [
            row["shape"],
            f"{row['warm_s']:.2f}",
            f"{row['empty_cache_s']:.2f}",
            *(f"{row[key]:.0f}" for key in sizes),
        ]
        for row in data["rows"]
    )
    header = "Shape | First token, s | With an empty kernel cache | Peak, MiB | Weights | KV | Rest"
    return table(header, rows, f"{origin(data)} Memory is for {data['rows'][0]['tokens']} tokens.")


def cpu() -> str:
    """Raddle and transformers on the same cores."""
    data = result("cpu")
    rows = (
        (name, f"{data['context'] * 1e3 / times['prefill_ms']:.0f}", f"{1e3 / times['decode_ms']:.1f}")
        for name, times in data["times"].items()
    )
    memory = f"Raddle's peak memory is {data['peak_mb']:.0f} MB, with {data['weights_mb']:.0f} MB of weights."
    floor = f"The floor is {1e3 / data['floor_ms']:.0f} tokens/s."
    return table("Tokens/s | Prefill | Decode", rows, f"{origin(data)} {floor} {memory}")


def accuracy() -> str:
    """Errors in log-probability on each device."""
    checks, host, full_size = result("gpu_checks"), result("cpu"), result("startup")
    columns = [
        host["logprob_errors"],
        {name: errors["bf16"] for name, errors in checks["models"].items()}
        | {row["shape"]: row["logprob_error"] for row in full_size["rows"]},
        {name: errors["f16"] for name, errors in checks["models"].items()},
    ]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = (
        [name, *(f"{column[name]:.4f}" if name in column else "" for column in columns)] for name in names
    )
    return table("Model | CPU | GPU, bf16 | GPU, f16", rows, origin(checks))


def kernels() -> str:
    """Each operator's benchmark cases."""
    data = result("kernels")
    rows = (
        [f"`{case['operator']}` {case['case']}", f"{case['time_us']:.1f}", f"{case['gb_per_s']:.0f}"]
        + [f"{case['tflop_per_s']:.0f}", f"{case['floor_share']:.0%}"]
        for case in data["cases"]
    )
    memory, matrix = (
        data["ceilings"]["bytes_per_second"] / 1e9,
        data["ceilings"]["operations_per_second"] / 1e12,
    )
    note = f"{origin(data)} The ceilings were {memory:.0f} GB/s and {matrix:.0f} TFLOP/s."
    return table("Case | µs | GB/s | TFLOP/s | Of the floor", rows, note)


TABLES: dict[str, Callable[[], str]] = {
    make.__name__: make
    for make in (
        headline,
        decode,
        prefill,
        batched,
        serving,
        batch_job,
        invariance,
        startup,
        cpu,
        accuracy,
        kernels,
        *attention_tables.TABLES,
        *decode_tables.TABLES,
        *cpu_tables.TABLES,
        *lab_tables.TABLES,
        *linear_attention_tables.TABLES,
        *vision_tables.TABLES,
        *engine_tables.TABLES,
        *product_tables.TABLES,
        *python_tables.TABLES,
        *quantization_tables.TABLES,
    )
} | scientific_tables.TABLES


def main() -> None:
    """Fills each marked place."""
    for page in PAGES:
        old = page.read_text(encoding="utf-8")
        new = MARKED.sub(lambda match: match[1] + TABLES[match[2]]() + match[3], old)
        if new != old and "--check" in sys.argv:
            raise SystemExit(f"{page.name} does not match benchmarks/results; run benchmarks/tables.py")
        if new != old:
            page.write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main()
