"""Saves what transformers computes from a two-layer checkpoint with a vocabulary of real size.

Usage: python tests/reference/wide_vocabulary.py tests/fixtures

The weights would take 20 MB, so only their recipe is saved, and the simulator's test makes them again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from expected import distributions, greedy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "vocab_size": 49152,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
TOKENIZER = "llama-head256"
PROMPT = "What does a loom do?"
"""20 tokens, with no chat template."""
NEW_TOKENS = 6
MIN_MARGIN = 0.4
MAX_SEEDS = 1000


def draw(seed: int, shape: list[int], step: float) -> torch.Tensor:
    """Multiples of `step` from -128 to 127, which bf16 holds exactly, from the SplitMix64 sequence."""
    bits = (np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(seed + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy((bits ^ bits >> np.uint64(31)).astype(np.int8)).reshape(shape) * step


def step(name: str) -> float:
    """A scale that keeps activations near 1, and spreads the logits."""
    return 2.0**-6 if "norm" in name else 2.0**-9 if "embed" in name else 2.0**-10


def main() -> None:
    """Tries seeds until one gives a varied answer that never comes close to a tie."""
    parser = argparse.ArgumentParser(description="Save the recipe and results of a wide checkpoint.")
    parser.add_argument("fixtures", type=Path, help="the folder of the fixtures")
    fixtures = parser.parse_args().fixtures
    prompt = AutoTokenizer.from_pretrained(fixtures / TOKENIZER).encode(PROMPT)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.float32).eval()
    for seed in range(MAX_SEEDS):
        tensors = []
        for index, (name, parameter) in enumerate(model.named_parameters()):
            stream, shape = seed << 40 | index << 32, list(parameter.shape)
            parameter.data = draw(stream, shape, step(name))
            tensors.append({"name": name, "shape": shape, "seed": stream, "step": step(name)})
        tokens = greedy(model, prompt)[:NEW_TOKENS]
        best, second = distributions(model, prompt, tokens).topk(2).values.T
        if len(set(tokens)) == NEW_TOKENS and (best - second).min() > MIN_MARGIN:
            break
    else:
        raise RuntimeError(f"none of {MAX_SEEDS} seeds gives a clear answer")
    saved = {
        "config": CONFIG,
        "tokenizer": TOKENIZER,
        "tensors": tensors,
        "prompt": PROMPT,
        "prompt_token_ids": prompt,
        "token_ids": tokens,
        "logprobs": [round(logprob, 6) for logprob in best.tolist()],
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in saved.items())
    (fixtures / "wide-vocabulary.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
