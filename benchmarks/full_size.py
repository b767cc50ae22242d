"""The PyTorch side of `startup.py`, in a process of its own so that it leaves nothing on the card.

full_size.py save SHAPE FOLDER    saves a seeded checkpoint
full_size.py compare FOLDER       reads the output of `raddle run --json`, and prints its largest error
"""

import itertools
import json
import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def save(shape: str, folder: str) -> None:
    """Random weights, and a tokenizer with a token for every logit."""
    config = AutoConfig.from_pretrained(shape)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(letters, repeat=length))
    tokens = list(
        itertools.islice(
            itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), config.vocab_size
        )
    )
    # Like Llama 3's, it has about two merges for each token.
    merges = [(token[:cut], token[cut:]) for token in tokens[256:] for cut in sorted({1, len(token) - 1})]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template="{{ messages[0].content }}"
    ).save_pretrained(folder)


@torch.no_grad()
def compare(folder: str) -> None:
    """Scores the tokens that Raddle chose with transformers in fp32."""
    answer = json.load(sys.stdin)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    # Only the parameters: the RoPE frequencies are in f32 already.
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    tokens = torch.tensor(answer["token_ids"], device="cuda")
    ids = torch.tensor([answer["prompt_token_ids"] + answer["token_ids"][:-1]], device="cuda")
    logprobs = model(ids, use_cache=False, logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].cpu()
    print((chosen - torch.tensor(answer["logprobs"])).abs().max().item())


if __name__ == "__main__":
    if sys.argv[1] == "save":
        save(*sys.argv[2:])
    else:
        compare(*sys.argv[2:])
