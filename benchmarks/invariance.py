"""Measures how far greedy answers depend on the other requests in the engine."""

import json
import random
import tempfile
from pathlib import Path

from common import FIXTURES, Bench, Json, hardware, read_json

REQUESTS = 64
TOKENS = 100
ALONE = ["--max-num-seqs=1", "--kv-cache-tokens=512"]
SETTINGS = {
    "alone again": ALONE,
    "all together": [f"--max-num-seqs={REQUESTS}", "--kv-cache-tokens=32768"],
    "in a cache that forces preemption": [f"--max-num-seqs={REQUESTS}", "--kv-cache-tokens=2048"],
}

Answer = list[tuple[str, float]]


def write_job(path: Path, model: Path) -> None:
    """Stretches of the model's test prompt, in groups of four that share two pages."""
    ids, draw = read_json(model / "expected.json")["prompt_token_ids"], random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for index in range(REQUESTS):
            prompt = ids[index // 4 * 100 :][: draw.randrange(130, 400)]
            body = {
                "prompt": prompt,
                "max_tokens": TOKENS,
                "temperature": 0,
                "ignore_eos": True,
                "logprobs": 0,
            }
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def read_answers(path: Path) -> dict[str, Answer]:
    """Each line's tokens with their log-probabilities."""
    records = (json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line)
    scores = {record["custom_id"]: record["response"]["body"]["choices"][0]["logprobs"] for record in records}
    return {
        name: list(zip(own["tokens"], own["token_logprobs"], strict=True)) for name, own in scores.items()
    }


def compare(answers: dict[str, Answer], alone: dict[str, Answer]) -> Json:
    """How many answers have the same tokens, and how far a log-probability moves before they part."""
    same, largest = 0, 0.0
    for name, expected in alone.items():
        for (token, logprob), (expected_token, expected_logprob) in zip(answers[name], expected, strict=True):
            largest = max(largest, abs(logprob - expected_logprob))
            if token != expected_token:
                break
        else:
            same += 1
    return {"same_tokens": same, "largest_logprob_change": largest}


def main() -> None:
    """Writes invariance.json."""
    parser = Bench.parser(__doc__)
    parser.add_argument(
        "model", type=Path, nargs="?", default=FIXTURES / "qwen2", help="a folder with an expected.json"
    )
    parser.add_argument("--device", default="cuda")
    settings = parser.parse_args()
    bench = Bench.from_arguments(settings)
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.jsonl")
        write_job(job, settings.model)

        def run(name: str, flags: list[str]) -> dict[str, Answer]:
            output = Path(scratch, name)
            bench.json(
                "batch", settings.model, f"--device={settings.device}", "-i", job, "-o", output, *flags
            )
            return read_answers(output)

        alone = run("alone", ALONE)
        rows = [{"setting": name, **compare(run(name, flags), alone)} for name, flags in SETTINGS.items()]
    results = {"model": settings.model.name, "requests": REQUESTS, "tokens": TOKENS, "rows": rows}
    bench.save("invariance", hardware(settings.device), results)


if __name__ == "__main__":
    main()
