"""Writes how transformers reads a set of configs: sizes, biases, windows and RoPE frequencies.

Usage: python tests/reference/configs.py tests/fixtures/configs.json
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
FOUR_LAYERS = {"num_hidden_layers": 4, "sliding_window": 128}
ALTERNATING = {**FOUR_LAYERS, "layer_types": ["sliding_attention", "full_attention"] * 2}
BIASES = {"attention_bias": True, "mlp_bias": True}

CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    **{f"{family} defaults": (family, {}) for family in ("llama", "mistral", "qwen2", "qwen3")},
    **{f"{family} bias keys": (family, BIASES) for family in ("llama", "mistral", "qwen2", "qwen3")},
    "stated head size": ("qwen3", {"hidden_size": 2560, "head_dim": 128, "rope_theta": 1000000}),
    "null head size": ("mistral", {"hidden_size": 3072, "head_dim": None}),
    "null KV heads": ("qwen2", {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": None}),
    "tied": ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 1e-5, "head_dim": 256}),
    "llama ignores a window": ("llama", FOUR_LAYERS),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mistral layer types": ("mistral", {**ALTERNATING, "head_dim": 128}),
    "qwen2 window not enabled": ("qwen2", {**FOUR_LAYERS, "max_window_layers": 1}),
    "qwen2 upper layers": ("qwen2", {**FOUR_LAYERS, "use_sliding_window": True, "max_window_layers": 3}),
    "qwen3 default window": ("qwen3", {"use_sliding_window": True}),
    "qwen3 layer types": ("qwen3", {**ALTERNATING, "use_sliding_window": True}),
    "linear": ("llama", {"rope_theta": 100000, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": (
        "llama",
        {
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rope_theta": 500000.0,
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192, **LLAMA3},
        },
    ),
    "llama3 without an original context": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}}),
    "yarn": ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}),
    "yarn untruncated": (
        "llama",
        {
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 150000,
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            },
        },
    ),
    "yarn attention factor": ("qwen3", {"rope_scaling": {**YARN, "attention_factor": 1.25, "beta_fast": 16}}),
    "yarn mscale": ("qwen3", {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707}}),
    "yarn implied factor": (
        "qwen3",
        {"max_position_embeddings": 98304, "rope_scaling": {**YARN, "factor": None, "beta_slow": 2}},
    ),
}


def observe(saved: dict[str, Any]) -> dict[str, Any]:
    """Builds the model without weights and reports what its modules ended up with."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(saved), encoding="utf-8")
        config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = model.model.layers
    attention, mlp = layers[0].self_attn, layers[0].mlp
    rope = type(model.model.rotary_emb)(config)
    # Mistral's layers take the window straight from the config.
    shared_window = config.sliding_window if config.model_type == "mistral" else None
    return {
        "hidden": attention.q_proj.in_features,
        "layers": len(layers),
        "heads": attention.q_proj.out_features // attention.head_dim,
        "kv_heads": attention.k_proj.out_features // attention.head_dim,
        "head_size": attention.head_dim,
        "ffn": mlp.up_proj.out_features,
        "vocab": model.lm_head.out_features,
        "norm_eps": torch.tensor(model.model.norm.variance_epsilon).item(),
        "tied": model.lm_head.weight is model.model.embed_tokens.weight,
        "qkv_bias": attention.q_proj.bias is not None,
        "output_bias": attention.o_proj.bias is not None,
        "mlp_bias": mlp.up_proj.bias is not None,
        "qk_norm": hasattr(attention, "q_norm"),
        "windows": [getattr(layer.self_attn, "sliding_window", shared_window) for layer in layers],
        "rope_scale": rope.attention_scaling,
        "rope_frequency_bits": rope.inv_freq.view(torch.int32).tolist(),
    }


def main() -> None:
    """Writes the file named on the command line, one case on each line."""
    parser = argparse.ArgumentParser(description="Write how transformers reads a set of configs.")
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    lines = []
    for name, (family, settings) in CONFIGS.items():
        saved = {"model_type": family, **settings}
        lines.append(json.dumps({"name": name, "config": saved, "expected": observe(saved)}))
    output.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
