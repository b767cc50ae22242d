"""Saves a tiny seeded checkpoint of each dense variant, with what transformers computes from it.

Usage: python tests/reference/seeded.py tests/fixtures [VARIANT...]

Seeds are tried in order until one gives a checkpoint that tells right from wrong: rounding to bf16 barely
moves its log-probabilities, while each likely mistake of an engine moves them far.
"""

import argparse
import random
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from expected import Expected, chat_prompt, compute, distributions, greedy, load_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import logging

MESSAGE_BYTES = 2280
"""With the template, more than one 2,048-token prefill chunk."""
SCORE_SPREAD = 2.5
"""The standard deviation of attention scores: a query then attends to tens of its 2,300 keys."""
LOGIT_SPREAD = 2.0
MIN_MARGIN = 0.2
MIN_DISTINCT_TOKENS = 7
MAX_BF16_SHIFT = 0.1
MIN_MISTAKE_SHIFT = 1.0
MAX_SEEDS = 5000

BYTES = 256
START, END = "<|start|>", "<|end|>"
SPECIAL_TOKENS = (START, "<|turn|>", END)
CHAT_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
<|turn|>{{ message.role }}
{{ message.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% endif %}
"""


@dataclass(frozen=True)
class Variant:
    """One checkpoint's family, sizes and storage."""

    model_type: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    settings: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1MB"
    adds_bos: bool = False
    """Whether the tokenizer starts raw text with a BOS token, as Llama's and Mistral's do."""


VARIANTS = {
    "llama": Variant(
        "llama",
        hidden=56,
        heads=4,
        kv_heads=2,
        head_size=64,
        ffn=168,
        adds_bos=True,
        settings={
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500_000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 512,
            },
        },
    ),
    "llama-bias": Variant(
        "llama",
        hidden=48,
        heads=2,
        kv_heads=2,
        head_size=64,
        ffn=72,
        dtype=torch.float32,
        shard_size="150KB",
        settings={
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0},
        },
    ),
    "llama-head256": Variant("llama", hidden=40, heads=2, kv_heads=1, head_size=256, ffn=101, settings={}),
    "qwen2": Variant(
        "qwen2",
        hidden=56,
        heads=7,
        kv_heads=1,
        head_size=64,
        ffn=136,
        settings={
            "use_sliding_window": True,
            "sliding_window": 150,
            "max_window_layers": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1_000_000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 1024,
            },
        },
    ),
    "qwen3": Variant(
        "qwen3",
        hidden=40,
        heads=4,
        kv_heads=2,
        head_size=128,
        ffn=104,
        dtype=torch.float16,
        settings={"rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0}},
    ),
    "mistral": Variant(
        "mistral",
        hidden=48,
        heads=4,
        kv_heads=2,
        head_size=96,
        ffn=136,
        adds_bos=True,
        settings={"sliding_window": 100},
    ),
}


def make_message(seed: int) -> str:
    """Made-up words, some with characters of several bytes."""
    rng = random.Random(seed)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"] + [
        "ñé",
        "ßø",
        "糸",
    ]
    words: list[str] = []
    while len(" ".join(words).encode()) < MESSAGE_BYTES:
        word = "".join(rng.choices(syllables, k=rng.randint(1, 4)))
        words.append(rng.choice([word, word, word, word.title(), f"{word},", f"{rng.randrange(1000)}."]))
    return " ".join(words)


def make_tokenizer(variant: Variant) -> PreTrainedTokenizerFast:
    """One token for each byte, then the special tokens."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    if variant.adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{START} $A", special_tokens=[(START, BYTES)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=START, eos_token=END, chat_template=CHAT_TEMPLATE
    )


def draw(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Values for one parameter, scaled so that activations stay near 1."""
    normal = torch.randn(shape, generator=generator)
    sharpness = SCORE_SPREAD**0.5
    if name.endswith("norm.weight"):
        # Random signs also keep a tied model from predicting the token that it just read.
        weight = normal.sign() * (0.5 + torch.rand(shape, generator=generator))
        return weight * sharpness if "q_norm" in name or "k_norm" in name else weight
    if name.endswith("bias"):
        return normal * 0.4
    weight = normal / shape[1] ** 0.5
    if "q_proj" in name or "k_proj" in name:
        return weight * sharpness
    if "embed_tokens" in name or "lm_head" in name:
        return weight * LOGIT_SPREAD
    return weight


def make_model(variant: Variant, seed: int) -> PreTrainedModel:
    """An fp32 model whose weights are exact in the variant's type."""
    config = AutoConfig.for_model(
        variant.model_type,
        hidden_size=variant.hidden,
        num_hidden_layers=2,
        num_attention_heads=variant.heads,
        num_key_value_heads=variant.kv_heads,
        head_dim=variant.head_size,
        intermediate_size=variant.ffn,
        vocab_size=BYTES + len(SPECIAL_TOKENS),
        max_position_embeddings=4096,
        bos_token_id=BYTES + SPECIAL_TOKENS.index(START),
        eos_token_id=BYTES + SPECIAL_TOKENS.index(END),
        **variant.settings,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(draw(name, parameter.shape, generator).to(variant.dtype))
    return model


def mistakes(folder: Path) -> Iterator[tuple[str, PreTrainedModel]]:
    """The saved model as engines with one likely mistake each would run it."""
    model = load_model(folder)
    rope = model.config.rope_parameters
    yield "theta", load_model(folder, rope_parameters={**rope, "rope_theta": rope["rope_theta"] * 10})
    if rope["rope_type"] != "default":
        unscaled = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        yield "no scaling", load_model(folder, rope_parameters=unscaled)
    if rope["rope_type"] == "yarn":
        yield "no attention factor", load_model(folder, rope_parameters={**rope, "attention_factor": 1.0})
    if getattr(model.config, "sliding_window", None):
        yield "no window", load_model(folder, sliding_window=model.config.max_position_embeddings)

    ignorable = {"layernorm.weight": 1.0, "model.norm.weight": 1.0, "q_norm.weight": 1.0, "proj.bias": 0.0}
    for suffix, neutral in ignorable.items():
        mistaken = load_model(folder)
        ignored = [parameter for name, parameter in mistaken.named_parameters() if name.endswith(suffix)]
        for parameter in ignored:
            parameter.data = torch.full_like(parameter, neutral)
        if ignored:
            yield f"no {suffix}", mistaken


def shift(model: PreTrainedModel, expected: Expected) -> float:
    """The most that `model` moves the log-probability of an expected token."""
    steps = distributions(model, expected.prompt_token_ids, expected.token_ids)
    chosen = steps[range(len(steps)), expected.token_ids]
    return (chosen - torch.tensor(expected.logprobs)).abs().max().item()


def answers_clearly(model: PreTrainedModel, prompt: list[int]) -> bool:
    """Whether the greedy answer is varied, has no special token and never comes close to a tie."""
    tokens = greedy(model, prompt)
    if max(tokens) >= BYTES or len(set(tokens)) < MIN_DISTINCT_TOKENS:
        return False
    best, second = distributions(model, prompt, tokens).topk(2).values.T
    return bool((best - second).min() > MIN_MARGIN)


def save(variant: Variant, folder: Path) -> str:
    """Replaces `folder` with a checkpoint and its `expected.json`; returns how far errors move it."""
    tokenizer = make_tokenizer(variant)
    for seed in range(MAX_SEEDS):
        model, message = make_model(variant, seed), make_message(seed)
        if not answers_clearly(model, chat_prompt(tokenizer, message)):
            continue
        if folder.exists():
            shutil.rmtree(folder)
        model.to(variant.dtype).save_pretrained(folder, max_shard_size=variant.shard_size)
        tokenizer.save_pretrained(folder)
        expected = compute(folder, message)
        bf16_shift = shift(load_model(folder, torch.bfloat16), expected)
        shifts = {name: shift(mistaken, expected) for name, mistaken in mistakes(folder)}
        if bf16_shift < MAX_BF16_SHIFT and min(shifts.values()) > MIN_MISTAKE_SHIFT:
            expected.save(folder / "expected.json")
            moved = ", ".join(f"{name} {size:.2f}" for name, size in shifts.items())
            return f"seed {seed}; log-probabilities move by: bf16 {bf16_shift:.3f}, {moved}"
    raise RuntimeError(f"none of {MAX_SEEDS} seeds tells right from wrong for {folder.name}")


def main() -> None:
    """Saves the variants named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description="Save seeded checkpoints and their expected results.")
    parser.add_argument("fixtures", type=Path, help="the folder that gets one subfolder for each variant")
    parser.add_argument("variants", nargs="*", choices=list(VARIANTS), help="all by default")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    for name in arguments.variants or VARIANTS:
        print(f"{name}: {save(VARIANTS[name], arguments.fixtures / name)}", flush=True)


if __name__ == "__main__":
    main()
