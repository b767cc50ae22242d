"""Two small tasks for lm-eval.

Run as a script, with `lm-eval[hf]` installed, it writes the scores of lm-eval's transformers back end to
tests/fixtures/lm-eval.json.
"""

import json
from importlib.metadata import version
from typing import Any

import datasets
import lm_eval
from served import FIXTURES, REAL_MODEL

EXPECTED = FIXTURES / "lm-eval.json"
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Oslo"]),
    ("Cloth is woven on a", ["loom", "ladder", "spoon"]),
    ("Wool comes from", ["sheep", "rivers", "granite quarries"]),
    ("Seventeen times three is", ["51", "41", "20"]),
    ("One, two, three,", ["four", "nine", "blue"]),
    ("The Norwegian city of Tromsø lies in the", ["far north", "Sahara 🐪", "south"]),
    ("The threads that run along a cloth are its", ["warp", "weft", "edges"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "of latitude"]),
]


def task(name: str, metric: str, **settings: Any) -> dict[str, Any]:
    rows = [{"text": text, "choices": choices, "answer": choices[0]} for text, choices in QUESTIONS]
    return {
        "task": name,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "doc_to_text": "text",
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        **settings,
    }


def evaluate(back_end: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The accuracy, each choice's log-probability and whether it is greedy, and the generated texts."""
    limits = {"until": ["."], "max_gen_toks": 8, "do_sample": False}
    tasks = [
        task("choose", "acc", output_type="multiple_choice", doc_to_choice="choices", doc_to_target=0),
        task(
            "write",
            "exact_match",
            output_type="generate_until",
            doc_to_target="answer",
            generation_kwargs=limits,
        ),
    ]
    run = lm_eval.simple_evaluate(back_end, arguments, tasks, device="cpu", bootstrap_iters=0)
    scores = [score for sample in run["samples"]["choose"] for score in sample["filtered_resps"]]
    return {
        "accuracy": run["results"]["choose"]["acc,none"],
        "logprobs": [round(float(logprob), 5) for logprob, _ in scores],
        "greedy": [bool(greedy) for _, greedy in scores],
        "texts": [sample["filtered_resps"][0] for sample in run["samples"]["write"]],
    }


if __name__ == "__main__":
    made_with = {package: version(package) for package in ("lm-eval", "transformers", "torch")}
    expected = {"made_with": made_with, **evaluate("hf", {"pretrained": REAL_MODEL, "dtype": "float32"})}
    EXPECTED.write_text(json.dumps(expected) + "\n", encoding="utf-8")
