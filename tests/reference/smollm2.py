"""Writes what transformers computes from the real SmolLM2-135M-Instruct.

Usage: python tests/reference/smollm2.py tests/fixtures/smollm2-135m.json
"""

import argparse
import random
from pathlib import Path

from expected import compute

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

WEAVERS = ("Marta", "Idris", "Noor", "Tobias", "Wen", "Ailsa")
COLOURS = ("indigo", "rust red", "pale grey", "moss green", "ochre")
CLOTHS = ("blanket", "scarf", "tablecloth", "shawl", "rug")
ENTRIES = (
    "{weaver} spread {count} threads of {colour} wool across the loom and began a {cloth}.",
    "It rained until noon, so {weaver} stayed indoors and mended the edge of the {colour} {cloth}.",
    "A visitor from the coast admired the {cloth} and paid {weaver} {count} coins for it.",
    "The {colour} dye ran out, and {weaver} walked to the market to order {count} more jars.",
    "{weaver} found a broken thread in the {cloth} and spent {count} minutes tying it back in.",
)


def make_message() -> str:
    """A workshop's diary and a question about it, longer than a 2,048-token prefill chunk."""
    rng = random.Random(0)
    days = [
        f"Day {day}: "
        + rng.choice(ENTRIES).format(
            weaver=rng.choice(WEAVERS),
            colour=rng.choice(COLOURS),
            cloth=rng.choice(CLOTHS),
            count=rng.randint(12, 90),
        )
        for day in range(1, 79)
    ]
    question = "Describe in a few sentences what life in this workshop is like."
    return "\n".join(["Here is the diary of a small weaving workshop.", "", *days, "", question])


def main() -> None:
    """Writes the file named on the command line."""
    parser = argparse.ArgumentParser(description=f"Write the expected results of {MODEL}.")
    parser.add_argument("output", type=Path)
    compute(MODEL, make_message()).save(parser.parse_args().output)


if __name__ == "__main__":
    main()
