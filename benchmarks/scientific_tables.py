"""The tables of the scientific operators, the hash tables and the codec."""

from functools import partial

from common import Json
from table_parts import origin, result, table

DEVICES = ("cuda", "cpu")


def figure(value: float) -> str:
    """With two significant digits, or whole."""
    return f"{value:,.0f}" if value >= 10 else f"{value:#.2g}"


def scientific(device: str) -> str:
    """Each call beside its original."""
    data = result(f"scientific_{device}")
    named = [(row["call"], " × ".join(map(str, row["shape"])), row) for row in data["morphology"]]
    named += [(row["call"], f"{data['bessel']['values']:,} values", row) for row in data["bessel"]["rows"]]
    named += [("sinkhorn", f"{row['points']:,} points, {row['dtype']}", row) for row in data["sinkhorn"]]
    rows = (
        (f"`{call}`", size, *map(figure, (row["ms"], row["peer_ms"], row["peer_ms"] / row["ms"])))
        + (f"{row['error']:.0e}" if "error" in row else "",)
        for call, size, row in named
    )
    note = (
        f"{origin(data)} SciPy {data['scipy']} and POT {data['pot']} on PyTorch. "
        f"BLEU of 256 sentences of 1,024 tokens takes {figure(data['bleu_ms'])} ms."
    )
    return table("Call | Input | Raddle, ms | Original, ms | Speed-up | Error", rows, note)


def filters(device: str) -> str:
    """False positives beside the theory, and times."""
    data = result(f"hashing_{device}")
    filters = data["filters"]
    rows = (
        (
            row["filter"],
            f"{row['bits']:.1f}",
            f"{row['false_positives']:.4%}",
            f"{row['false_positives'] / filters['theory']:.2f}",
        )
        + tuple(figure(filters["keys"] / row[key] / 1e3) for key in ("present_ms", "absent_ms"))
        for row in filters["rows"]
    )
    note = (
        f"{origin(data)} There are {filters['keys']:,} keys, and the cuckoo filter is "
        f"{filters['cuckoo_load']:.1%} full."
    )
    return table("Filter | Bits a key | False positives | Of theory | Present, M/s | Absent, M/s", rows, note)


def kmers(device: str) -> str:
    """The two filters on one genome."""
    data = result(f"hashing_{device}")
    rows = (
        (
            f"`{row['filter']}`",
            f"{row['bytes'] / 1e6:.1f}",
            *(f"{row[key]:.3%}" for key in ("unrelated", "substituted")),
            figure(data["kmers"]["bases"] / row["ms"] / 1e3),
        )
        for row in data["kmers"]["rows"]
    )
    peaks = " and ".join(f"{row['mb']:.0f} MB for {row['reads']:,} reads" for row in data["query"])
    note = (
        f"A random genome of {data['kmers']['bases']:,} bases, with k = 31. "
        f"`raddle kmer query` peaks at {peaks}. {origin(data)}"
    )
    return table(
        "Filter | MB | Unrelated k-mers found | Changed k-mers found, with 1% substitutions | Queries, M/s",
        rows,
        note,
    )


def codec(device: str) -> str:
    """Ratios and rates."""
    data = result(f"kv_codec_{device}")

    def rate(times: Json) -> str:
        return figure(times["raw_gb_s"]) + (f" ({times['of_copy']:.0%})" if device == "cuda" else "")

    rows = (
        (row["dtype"], "from a sample" if row["calibrated"] else "for each block", f"{row['ratio']:.3f}")
        + tuple(rate(row[call]) for call in ("encode", "decode"))
        for row in data["rows"]
    )
    note = (
        f"The keys and values of {data['model']} after {data['tokens']:,} tokens of English. {origin(data)}"
    )
    return table("Type | Codebook | Ratio | Encode, GB/s | Decode, GB/s", rows, note)


def maps() -> str:
    """A `HashMap` on each device, beside two other ways to reach as many values."""
    results = [result(f"hashing_{device}") for device in DEVICES]
    calls = ("insert", "get", "random_reads", "searchsorted")
    rows = (
        (device, f"{keys:,}", *(figure(keys / data["maps"]["ms"][call] / 1e3) for call in calls))
        for device, data in zip(DEVICES, results, strict=True)
        for keys in [data["maps"]["keys"]]
    )
    header = "Millions a second | Keys | `insert` | `get` | Random 8-byte reads | `torch.searchsorted`"
    return table(header, rows, " ".join(map(origin, results)))


TABLES = {"maps": maps} | {
    f"{make.__name__}_{device}": partial(make, device)
    for make in (scientific, filters, kmers, codec)
    for device in DEVICES
}
