"""What the benchmark scripts share: their arguments, the `raddle` binary, model shapes and result files."""

import argparse
import datetime
import json
import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
SHAPES = ROOT / "benchmarks" / "shapes"
FIXTURES = ROOT / "tests" / "fixtures"

Json = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    """One script's run."""

    raddle: Path
    commit: str
    output: Path

    @staticmethod
    def parser(description: str | None) -> argparse.ArgumentParser:
        """The arguments that every script takes."""
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--raddle", type=Path, default=ROOT / "target/release/raddle", help="the binary")
        parser.add_argument("--commit", help="the commit that it was built from; by default, ask git")
        parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the result")
        return parser

    @staticmethod
    def from_arguments(arguments: argparse.Namespace) -> "Bench":
        """The run that the parsed arguments describe."""
        commit = arguments.commit or capture("git", "-C", ROOT, "rev-parse", "--short", "HEAD")
        return Bench(arguments.raddle.resolve(), commit, arguments.output)

    def json(self, *arguments: object, stdin: str = "", env: dict[str, str] | None = None) -> Json:
        """What `raddle ARGUMENTS --json` prints."""
        return dict(json.loads(capture(self.raddle, *arguments, "--json", stdin=stdin, env=env)))

    def save(self, name: str, hardware: Json, results: Json) -> None:
        """Writes `name`.json, with where and when it was measured."""
        record = {"commit": self.commit, "date": datetime.date.today().isoformat(), **hardware, **results}
        self.output.mkdir(parents=True, exist_ok=True)
        text = json.dumps(rounded(record), indent=1) + "\n"
        (self.output / f"{name}.json").write_text(text, encoding="utf-8")


def capture(*command: object, stdin: str = "", env: dict[str, str] | None = None) -> str:
    """The standard output of a command that must succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, input=stdin, capture_output=True, encoding="utf-8", env=os.environ | (env or {})
    )
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout.strip()


def rounded(value: Any) -> Any:
    """`value` with five significant digits in every float."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def query_gpu(field: str) -> str:
    """One field of `nvidia-smi` for the first card."""
    return capture("nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits")


def gpu_hardware() -> Json:
    """The card and its driver."""
    return {"card": query_gpu("name"), "driver": query_gpu("driver_version")}


def cpu_hardware() -> Json:
    """The processor, and the cores that this process may use."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {"processor": next(names, platform.machine()), "cores": len(os.sched_getaffinity(0))}


def hardware(device: str) -> Json:
    """What a `--device` runs on."""
    return cpu_hardware() if device == "cpu" else gpu_hardware()


def logprob_error(
    bench: Bench, model: object, expected: Json, *flags: str, env: dict[str, str] | None = None
) -> float:
    """The largest difference from transformers' log-probabilities. Raddle must choose the same tokens."""
    greedy = ["--temperature=0", "--repetition-penalty=1", "--ignore-eos"]
    count = f"--max-tokens={len(expected['token_ids'])}"
    answer = bench.json("run", model, "-", *greedy, count, *flags, stdin=expected["message"], env=env)
    for field in ("prompt_token_ids", "token_ids"):
        if answer[field] != expected[field]:
            ours, theirs = answer[field][-12:], expected[field][-12:]
            raise RuntimeError(f"{model}: {field} end in {ours}, not {theirs}")
    return float(max(abs(a - b) for a, b in zip(answer["logprobs"], expected["logprobs"], strict=True)))


def read_json(path: Path) -> Json:
    """The object in a file."""
    return dict(json.loads(path.read_text(encoding="utf-8")))
