"""The tables of linear attention, and of the models built on it."""

from table_parts import origin, result, table


def linear_attention() -> str:
    """Each call beside flash-linear-attention."""
    data = result("linear_attention")
    rows = (
        (f"`chunk_{row['rule']}`", ", ".join(map(str, row["sizes"])), row["dtype"].removeprefix("torch."))
        + (f"{row['us']['raddle']:.1f}", f"{row['us']['fla']:.1f}")
        + (f"{row['us']['fla'] / row['us']['raddle']:.2f}",)
        + tuple(f"{row['error'][who]:.1e}" for who in ("raddle", "fla"))
        for row in data["gtr"] + data["large"]
    )
    note = (
        f"{origin(data)} fla-core {data['fla']}. A first call with an empty kernel cache takes at most "
        f"{max(data['first_call_seconds'].values()):.1f} s."
    )
    header = "Function | B, T, H, K, V | Type | Raddle, µs | FLA, µs | Speed-up | Error | FLA's"
    return table(header, rows, note)


def fixed_total() -> str:
    """The same tokens in ever longer sequences."""
    data = result("linear_attention")
    lines: dict[tuple[int, str], list[float]] = {}
    for row in data["fixed_total"]:
        lines.setdefault((row["total"], row["rule"]), []).append(row["us"])
    rows = (
        (f"`chunk_{rule}`", f"{total:,}", f"{first * 1e3 / total:.1f}")
        + tuple(f"{us / first - 1:+.0%}" for us in others)
        for (total, rule), (first, *others) in sorted(lines.items(), key=lambda line: -line[0][0])
    )
    first, *others = dict.fromkeys(f"{row['length']:,}" for row in data["fixed_total"])
    header = f"Function | Tokens in all | ns a token at {first} | At {' | At '.join(others)}"
    return table(header, rows, f"16 heads, with K = V = 128 in bf16. {origin(data)}")


def recurrent_decode() -> str:
    """Decode near the start of a sequence and far into it."""
    data = result("recurrent_decode")
    rows = (
        (row["shape"], f"{row['context']:,}", f"{row['decode_ms']:.3f}", f"{row['floor_ms']:.3f}")
        + (f"{row['floor_share']:.1%}",)
        for row in data["rows"]
    )
    return table("Shape | Depth | Step, ms | Floor | Share", rows, origin(data))


TABLES = (linear_attention, fixed_total, recurrent_decode)
