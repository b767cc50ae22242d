"""Times `raddle serve` over HTTP at several concurrencies, with and without the SM split.

Each client sends its next request when its last one ends. Prompts are random token ids, so none is cached.
"""

import argparse
import asyncio
import bisect
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import SHAPES, Bench, Json, hardware, read_json

TOKEN_CHUNK = re.compile(rb'"finish_reason":null')
USAGE = re.compile(rb'data: (\{[^\n]*"usage"[^\n]*)\n')
READY = re.compile(r"ready at http://[\d.]+:(\d+)")


class Exchange(asyncio.Protocol):
    """One streamed request. It only notes when bytes arrive, so that parsing costs the run nothing."""

    def __init__(self) -> None:
        self.reads: list[tuple[float, bytes]] = []
        self.closed = asyncio.get_running_loop().create_future()
        self.start = 0.0

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.perf_counter(), data))

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def token_times(self, tokens: int) -> list[float]:
        """When each token's chunk was whole. The answer must have exactly `tokens`."""
        text = b"".join(data for _, data in self.reads)
        ends = list(itertools.accumulate(len(data) for _, data in self.reads))
        times = [self.reads[bisect.bisect_left(ends, chunk.end())][0] for chunk in TOKEN_CHUNK.finditer(text)]
        usage = USAGE.search(text)
        if not usage or len(times) != tokens or json.loads(usage[1])["usage"]["completion_tokens"] != tokens:
            raise RuntimeError(f"an answer has {len(times)} of {tokens} tokens, and ends in {text[-400:]!r}")
        return times


def http_request(prompt: list[int], tokens: int) -> bytes:
    """A completion of exactly `tokens`, with the model's own sampling settings."""
    options = {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    body = json.dumps({"prompt": prompt, **options, "stream_options": {"include_usage": True}})
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{body}".encode()


async def send_all(port: int, requests: list[bytes], concurrency: int) -> list[Exchange]:
    """Sends the requests from `concurrency` clients."""
    queue, exchanges = iter(requests), []

    async def client() -> None:
        for request in queue:
            start = time.perf_counter()
            transport, exchange = await asyncio.get_running_loop().create_connection(
                Exchange, "127.0.0.1", port
            )
            exchange.start = start
            exchanges.append(exchange)
            transport.write(request)
            await exchange.closed

    await asyncio.gather(*(client() for _ in range(concurrency)))
    return exchanges


def spread_ms(name: str, seconds: list[float]) -> Json:
    """The median, and the 99th percentile by nearest rank."""
    p99 = sorted(seconds)[-(len(seconds) // 100) - 1]
    return {f"{name}_median_ms": 1e3 * statistics.median(seconds), f"{name}_p99_ms": 1e3 * p99}


def measure_level(port: int, concurrency: int, count: int, settings: argparse.Namespace) -> Json:
    """`count` requests at one concurrency."""
    vocab = range(read_json(settings.model / "config.json")["vocab_size"])
    draw = random.Random(f"{concurrency} {count}")
    requests = [http_request(draw.choices(vocab, k=settings.prompt), settings.tokens) for _ in range(count)]
    start, busy = time.perf_counter(), time.process_time()
    exchanges = asyncio.run(asyncio.wait_for(send_all(port, requests, concurrency), settings.timeout))
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    answers = [exchange.token_times(settings.tokens) for exchange in exchanges]
    first_tokens = [times[0] - exchange.start for exchange, times in zip(exchanges, answers, strict=True)]
    gaps = [later - earlier for times in answers for earlier, later in itertools.pairwise(times)]
    return {
        "concurrency": concurrency,
        "requests": count,
        "tokens_per_s": count * settings.tokens / seconds,
        **spread_ms("first_token", first_tokens),
        **spread_ms("gap", gaps),
        "decode_ms": 1e3 * statistics.median((times[-1] - times[0]) / (len(times) - 1) for times in answers),
        "client_busy_share": busy / seconds,
    }


@contextmanager
def server(command: list[str], cache: Path, timeout: float) -> Iterator[tuple[int, float]]:
    """The port of a server that is ready, and the seconds that it took."""
    with tempfile.TemporaryDirectory() as scratch:
        log, start = Path(scratch, "log"), time.perf_counter()
        with log.open("w") as stderr:
            process = subprocess.Popen(
                command, stderr=stderr, env=os.environ | {"RADDLE_CACHE_DIR": str(cache)}
            )
        try:
            while not (ready := READY.search(log.read_text())):
                if process.poll() is not None or time.perf_counter() - start > timeout:
                    raise RuntimeError("the server did not get ready")
                time.sleep(0.02)
            yield int(ready[1]), time.perf_counter() - start
        finally:
            process.kill()
            process.wait()
            print(log.read_text(), end="", flush=True)


def measure_server(bench: Bench, run: Json, cache: Path, settings: argparse.Namespace) -> None:
    """Fills `run` in as it goes, so that a failure keeps what came before it."""
    command = [str(bench.raddle), "serve", str(settings.model), "--random-weights", "--port=0"]
    command += [f"--device={settings.device}", *(["--sm-split"] if run["sm_split"] else [])]
    run["cache_was_empty"] = not any(cache.rglob("*"))
    with server(command, cache, settings.timeout) as (port, run["ready_s"]):
        kernels = set(cache.rglob("*"))
        measure_level(port, 1, 1, settings)
        for concurrency in settings.concurrency:
            run["rows"].append(measure_level(port, concurrency, max(2 * concurrency, 4), settings))
            run["files_added_by_requests"] = len(set(cache.rglob("*")) - kernels)
            print(json.dumps(run["rows"][-1]), flush=True)


def measure_bench(bench: Bench, results: Json, cache: Path, settings: argparse.Namespace) -> None:
    """`raddle bench` at the same depths, and the share of its rate that one stream keeps."""
    sizes = [f"--context={settings.prompt}", f"--tokens={settings.tokens}", f"--device={settings.device}"]
    alone = bench.json(
        "bench", settings.model, "--random-weights", *sizes, env={"RADDLE_CACHE_DIR": str(cache)}
    )
    results["bench"] = {key: alone[key] for key in ("prefill_ms", "decode_ms")}
    for row in results["runs"][0]["rows"]:
        if row["concurrency"] == 1:
            results["one_stream_share_of_bench"] = alone["decode_ms"] / row["decode_ms"]


def main() -> None:
    """Writes serving.json, after each stage."""
    parser = Bench.parser(__doc__)
    parser.add_argument("--model", type=Path, default=SHAPES / "qwen2.5-7b", help="a folder with a config")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompt", type=int, default=1000, help="the tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=200, help="the tokens of each answer")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--timeout", type=float, default=45, help="seconds for a start, or for a concurrency")
    settings = parser.parse_args()
    bench, machine = Bench.from_arguments(settings), hardware(settings.device)

    plain: Json = {"sm_split": False, "rows": []}
    split: Json = {"sm_split": True, "rows": []}
    sizes = {"shape": settings.model.name, "prompt_tokens": settings.prompt, "new_tokens": settings.tokens}
    results: Json = {**sizes, "runs": [plain, split]}
    failed = False
    with tempfile.TemporaryDirectory() as cache:
        for stage, record in ((measure_server, plain), (measure_bench, results), (measure_server, split)):
            try:
                stage(bench, record, Path(cache), settings)
            except (RuntimeError, OSError, asyncio.TimeoutError) as error:
                record["error"], failed = repr(error), True
                print(f"error: {error!r}", flush=True)
            bench.save("serving", machine, results)
    if failed or any(run["files_added_by_requests"] for run in (plain, split)):
        raise SystemExit("error: a stage failed, or a request compiled a kernel; see serving.json")


if __name__ == "__main__":
    main()
