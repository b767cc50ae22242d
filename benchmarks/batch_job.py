"""Times `raddle batch` on shuffled prompts that share long prefixes, in prefix and in arrival order.

The engine's scheduler itself favours cached prefixes among the lines that it holds. Arrival order therefore
runs twice: with the same window as the sorted job, and strictly, with only the lines that the cache holds.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from common import SHAPES, Bench, Json, hardware, read_json

PAGE_TOKENS = 64


def write_job(path: Path, settings: argparse.Namespace) -> None:
    """Prompts of random token ids. Each prefix has an equal share of them."""
    draw = random.Random(0)
    vocab = range(read_json(settings.model / "config.json")["vocab_size"])
    prefixes = [draw.choices(vocab, k=settings.prefix_tokens) for _ in range(settings.prefixes)]
    with path.open("w", encoding="utf-8") as file:
        for index in draw.sample(range(settings.prompts), settings.prompts):
            prompt = prefixes[index % settings.prefixes] + draw.choices(vocab, k=settings.own_tokens)
            body = {"prompt": prompt, "max_tokens": settings.new_tokens, "ignore_eos": True}
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def run_job(bench: Bench, job: Path, order: str, window: int, settings: argparse.Namespace) -> Json:
    """The job's summary, with how many prompts did not find their whole prefix in the cache."""
    output = job.with_name(f"{order}-{window}.jsonl")
    files = ["-i", job, "-o", output, f"--order={order}"]
    room = [f"--kv-cache-tokens={cache_tokens(settings)}", f"--max-num-seqs={window}"]
    summary = bench.json(
        "batch", settings.model, "--random-weights", f"--device={settings.device}", *files, *room
    )
    records = [json.loads(line) for line in output.read_text(encoding="utf-8").split("\n") if line]
    if summary["failed"] or sorted(int(record["custom_id"]) for record in records) != [
        *range(settings.prompts)
    ]:
        raise RuntimeError(f"not every line has one answer: {summary}, starting with {records[:1]}")
    cached = [
        record["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for record in records
    ]
    misses = sum(tokens < shared_tokens(settings) for tokens in cached)
    return {"order": order, "max_num_seqs": window, **summary, "prefix_misses": misses}


def shared_tokens(settings: argparse.Namespace) -> int:
    """The part of a prefix that can be shared: its whole pages."""
    return int(settings.prefix_tokens // PAGE_TOKENS * PAGE_TOKENS)


def cache_tokens(settings: argparse.Namespace) -> int:
    """The pages of `room` whole sequences."""
    sequence = settings.prefix_tokens + settings.own_tokens + settings.new_tokens
    return int(settings.room * -(-sequence // PAGE_TOKENS) * PAGE_TOKENS)


def main() -> None:
    """Writes batch_job.json, after each run."""
    parser = Bench.parser(__doc__)
    parser.add_argument("--model", type=Path, default=SHAPES / "llama-3.2-1b", help="a folder with a config")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--prefixes", type=int, default=20)
    parser.add_argument("--prefix-tokens", type=int, default=2000)
    parser.add_argument("--own-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--room", type=int, default=4, help="how many prefixes the KV cache holds")
    parser.add_argument("--max-num-seqs", type=int, default=256)
    settings = parser.parse_args()
    bench, machine = Bench.from_arguments(settings), hardware(settings.device)

    sizes = ("prompts", "prefixes", "prefix_tokens", "own_tokens", "new_tokens")
    results: Json = {"shape": settings.model.name, **{size: getattr(settings, size) for size in sizes}}
    unshared = settings.prefix_tokens + settings.own_tokens - shared_tokens(settings)
    results["kv_cache_tokens"] = cache_tokens(settings)
    results["fewest_computed_tokens"] = (
        settings.prefixes * shared_tokens(settings) + settings.prompts * unshared
    )
    rows: list[Json] = []
    results["rows"] = rows
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.jsonl")
        write_job(job, settings)
        wide = settings.max_num_seqs
        for order, window in (("prefix", wide), ("arrival", wide), ("arrival", settings.room)):
            row = run_job(bench, job, order, window, settings)
            rows.append(row)
            row["times_as_long_as_sorted"] = row["seconds"] / rows[0]["seconds"]
            print(json.dumps(row), flush=True)
            bench.save("batch_job", machine, results)


if __name__ == "__main__":
    main()
