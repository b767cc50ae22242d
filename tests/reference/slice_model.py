"""Writes a slice of SmolLM2-135M-Instruct: real weights, yet small enough to copy to a GPU host.

Usage: python tests/reference/slice_model.py FOLDER

The folder also gets an `expected.json`, like the seeded checkpoints.
"""

import argparse
import json
from pathlib import Path

import torch
from expected import compute, load_model
from smollm2 import MODEL, make_message
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging

LAYERS = 3
VOCABULARY = 8192


def save_weights(folder: Path) -> None:
    """Keeps the first layers and the first rows of the tied embedding table."""
    model = load_model(MODEL, torch.bfloat16)
    model.model.layers = model.model.layers[:LAYERS]
    model.config.num_hidden_layers = LAYERS
    model.resize_token_embeddings(VOCABULARY)
    model.save_pretrained(folder)


def save_tokenizer(folder: Path) -> None:
    """Keeps the first ids, which hold the special tokens and the bytes, and the merges among them."""
    whole = AutoTokenizer.from_pretrained(MODEL)
    description = json.loads(Tokenizer.from_pretrained(MODEL).to_str())
    bpe = description["model"]
    kept = {token: index for token, index in bpe["vocab"].items() if index < VOCABULARY}
    bpe["vocab"] = kept
    bpe["merges"] = [
        [left, right] for left, right in bpe["merges"] if {left, right, left + right} <= kept.keys()
    ]
    sliced = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(description)),
        chat_template=whole.chat_template,
        **whole.special_tokens_map,
    )
    sliced.save_pretrained(folder)


def main() -> None:
    """Writes the slice to the folder named on the command line."""
    parser = argparse.ArgumentParser(description=f"Write a slice of {MODEL}.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    logging.disable_progress_bar()
    save_weights(folder)
    save_tokenizer(folder)
    compute(folder, make_message()).save(folder / "expected.json")


if __name__ == "__main__":
    main()
