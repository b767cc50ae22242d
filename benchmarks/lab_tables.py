"""The tables of the judge, the search and the probes."""

import statistics
from collections import Counter

from table_parts import origin, result, table

KNOWN_SHAPES = 5


def judge() -> str:
    """Wrong and honest kernels, and a kernel against itself."""
    data = result("lab")
    kernels, standings = data["kernels"]["kernels"], data["itself"]["standings"]
    wrong, honest = ([row for row in kernels if bool(row["stage"]) == side] for side in (True, False))
    low, high = data["itself"]["ratios"]
    rows = [
        ("Wrong or cheating kernels", f"{sum(row['as_expected'] for row in wrong)} of {len(wrong)} rejected"),
        ("Honest variants", f"{sum(row['as_expected'] for row in honest)} of {len(honest)} passed"),
        (
            "A kernel against a second build of itself",
            f"`faster` in {standings.get('faster', 0)} of {sum(standings.values())} trials, "
            f"with ratios from {low:.2f} to {high:.2f}",
        ),
    ]
    return table("Trial | Result", rows, f"{origin(data)} Other programs used the card meanwhile.")


def scripted_search() -> str:
    """The winner beside the naive kernel."""
    data = result("search")
    rows = (
        (row["target"], f"{row['incumbent']:.1f}", f"{row['candidate']:.1f}")
        + (f"{row['ratio']:.2f} ({row['interval'][0]:.2f} to {row['interval'][1]:.2f})",)
        for row in data["timing"]["targets"]
    )
    note = (
        f"{origin(data)} The rounds gave: {', '.join(data['outcomes'])}. "
        f"Nsight Compute gave {data['nsight_counters']} counters, and the profile showed the winner."
    )
    return table("Call | Naive, µs | Winner, µs | Ratio", rows, note)


def card_levels() -> str:
    """Each level of memory."""
    data = result("card")
    profile = data["profile"]
    rows = (
        (f"`{row['name']}`", f"{row['latency_seconds'] * 1e9:.0f}", f"{row['bytes_per_second'] / 1e9:,.0f}")
        for row in profile["levels"]
    )
    rates = (
        f"{row['operations_per_second'] / 1e12:,.0f} in {row['dtype']}" for row in profile["tensor_rates"]
    )
    note = (
        f"{origin(data)} Tensor cores, in TOP/s: {', '.join(rates)}. A launch takes "
        f"{profile['launch_seconds'] * 1e6:.2f} µs, and a dependent one "
        f"{profile['dependent_launch_seconds'] * 1e6:.2f}."
    )
    return table("Level | Latency, ns | GB/s", rows, note)


def predictions() -> str:
    """The mean error, by how many other shapes of a call's operator were timed."""
    data = result("card")
    calls = data["ranking"]
    shapes = Counter(call["operator"] for call in calls)
    groups = {
        f"With at least {KNOWN_SHAPES} other shapes of their operator": [
            call for call in calls if shapes[call["operator"]] > KNOWN_SHAPES
        ],
        "With fewer, or none": [call for call in calls if shapes[call["operator"]] <= KNOWN_SHAPES],
        "All": calls,
    }
    rows = (
        (name, len(group))
        + tuple(
            f"{statistics.mean(abs(call[key] / call['seconds'] - 1) for call in group):.1%}"
            for key in ("arithmetic_seconds", "predicted_seconds")
        )
        for name, group in groups.items()
    )
    return table("Calls | Count | Error of arithmetic | With the correction", rows, origin(data))


TABLES = (judge, scripted_search, card_levels, predictions)
