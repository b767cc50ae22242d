"""Writes the distributions that transformers samples from, for a few settings.

Usage: python tests/reference/sampling.py tests/fixtures/sampling.json
"""

import json
import sys
from pathlib import Path

import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

LOGITS = [1.5, -0.7, 0.2, 2.1, -2.0, 0.9, 1.1, -0.1, 0.5, 1.8]
PROMPT = [1, 3, 3, 8]
NEUTRAL = {"repetition_penalty": 1.0, "temperature": 1.0, "top_k": len(LOGITS), "top_p": 1.0, "min_p": 0.0}
CHANGES: list[dict[str, float]] = [
    {},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_p": 0.7},
    {"min_p": 0.25, "temperature": 2.0},
    {"repetition_penalty": 1.8},
    {"top_k": 5, "top_p": 0.7},
    {"repetition_penalty": 1.3, "temperature": 1.5, "top_k": 7, "top_p": 0.9, "min_p": 0.5},
]


def probabilities(settings: dict[str, float]) -> list[float]:
    """Applies the processors in the order that `generate` does."""
    processors = LogitsProcessorList(
        [
            RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"]),
            TemperatureLogitsWarper(settings["temperature"]),
            TopKLogitsWarper(settings["top_k"]),
            TopPLogitsWarper(settings["top_p"]),
            MinPLogitsWarper(settings["min_p"]),
        ]
    )
    scores = processors(torch.tensor([PROMPT]), torch.tensor([LOGITS]))
    return [round(value, 6) for value in scores[0].softmax(-1).tolist()]


if __name__ == "__main__":
    cases = [NEUTRAL | change | {"probabilities": probabilities(NEUTRAL | change)} for change in CHANGES]
    lines = ",\n".join(f"  {json.dumps(case)}" for case in cases)
    Path(sys.argv[1]).write_text(f'{{"logits": {LOGITS}, "prompt": {PROMPT}, "cases": [\n{lines}\n]}}\n')
