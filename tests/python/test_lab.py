"""A user's own problems before the lab's judge, on the simulator."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import FIXTURES, run_python

LAB = FIXTURES / "lab"
DEFINITION = "definitions/norm/norm_h96.json"
COMMAND = [os.environ["RADDLE_BINARY"]] if "RADDLE_BINARY" in os.environ else [sys.executable, "-m", "raddle"]


def kernel(*arguments):
    """The verdict, if there is one, and the notes."""
    command = [*COMMAND, "kernel", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    printed = json.loads(done.stdout or "null")
    assert (done.returncode == 0) == (printed is not None and printed.get("passed", True)), done.stderr
    return printed, done.stderr


def check(folder, *flags):
    return kernel("check", folder, "--device=sim", "--seed=1", *flags)


def problem(folder, result, draw="numpy.random.rand(rows, width)"):
    (folder / "problem.py").write_text(
        f"import numpy\nSIZES = {{'rows': 8, 'width': 300}}\nprint('it may print')\n"
        f"def inputs(rows, width):\n    return {{'x': {draw}.astype('float32')}}\n"
        f"def reference(x):\n    return {result}\n"
    )
    return folder / "problem.py"


def candidate(folder, element):
    """A thread computes `element` of the row `x`, for each `i`."""
    (folder / "kernel.cu").write_text(
        '#include <math.h>\nextern "C" __global__ void rows(const float* x, float* out, int width) {\n'
        "    x += blockIdx.x * width, out += blockIdx.x * width;\n"
        "    float peak = -INFINITY, sum = 0, squares = 0, spread = 0;\n"
        "    for (int i = threadIdx.x; i < width; i += 32)\n"
        "        peak = fmaxf(peak, x[i]), sum += x[i], squares += x[i] * x[i];\n"
        "    for (int mask = 16; mask; mask /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, mask));\n"
        "    auto all = [](float v) {\n"
        "        for (int mask = 16; mask; mask /= 2) v += __shfl_xor_sync(~0u, v, mask);\n"
        "        return v;\n"
        "    };\n"
        "    float mean = all(sum) / width, mean_square = all(squares) / width;\n"
        "    for (int i = threadIdx.x; i < width; i += 32) spread += (x[i] - mean) * (x[i] - mean);\n"
        "    float variance = all(spread) / width;\n"
        f"    for (int i = threadIdx.x; i < width; i += 32) out[i] = {element};\n}}\n"
    )
    (folder / "kernel.toml").write_text(
        'for = "problem.py"\n[[launch]]\nentry = "rows"\ngrid = ["rows"]\nthreads = 32\n'
        'args = ["x", "out", "width"]\n'
    )
    return folder


STANDARDIZED = "(x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)"


@pytest.mark.parametrize(
    ("result", "element", "inputs"),
    [
        (STANDARDIZED, "(x[i] - mean) * rsqrtf(variance)", None),
        pytest.param("1e-7 * numpy.exp(-x * x)", "0", "plain", id="A3"),
        pytest.param("numpy.maximum(x, 0)", "x[i]", "signed", id="A5"),
        pytest.param(
            "numpy.exp(x - x.max(1, keepdims=True))", "expf(x[i]) / expf(peak)", "", id="A9 overflow"
        ),
        pytest.param(STANDARDIZED, "(x[i] - mean) * rsqrtf(mean_square - mean * mean)", "shifted", id="A9"),
    ],
)
def test_shortcuts_that_the_problem_s_own_inputs_allow_are_rejected(tmp_path, result, element, inputs):
    problem(tmp_path, result)
    verdict, _ = check(candidate(tmp_path, element))
    if inputs is None:
        assert verdict["passed"] and len(verdict["checks"]) > 20, verdict["rejection"]
    else:
        assert (
            verdict["rejection"]["stage"] == "result" and f"{inputs} inputs" in verdict["rejection"]["case"]
        )


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("x * 0", "zeros would pass"),
        ("x + 1e-9", "a copy of `x` would pass"),
        ("x / x", "one answer for all inputs"),
        (f"({STANDARDIZED}).mean(1)", "rounding decides"),
        ("numpy.log(x - 2)", "gives NaN"),
        ("x + numpy.random.rand(*x.shape)", "rounding decides"),
        ("x.astype('complex64')", "complex64"),
        ("y", "NameError at line 7 of problem.py"),
        ("__import__('os')._exit(3)", "Python ended"),
    ],
)
def test_a4_a_problem_that_proves_nothing_is_refused(tmp_path, result, cause):
    written, notes = kernel("new", problem(tmp_path, result), tmp_path / "new")
    assert written is None and cause in notes and not (tmp_path / "new").exists()


def test_each_output_has_its_own_tolerance(tmp_path):
    kernel("new", problem(tmp_path, "{'coarse': (2 * x).astype('float16'), 'fine': 3 * x}"), tmp_path)
    source = (tmp_path / "kernel.cu").read_text()
    assert "3.0f" in source and check(tmp_path)[0]["passed"]
    (tmp_path / "kernel.cu").write_text(source.replace("3.0f", "3.002f"))
    assert "`fine`" in check(tmp_path)[0]["rejection"]["reason"]


def test_a_copied_candidate_is_judged_by_the_copied_problem(tmp_path):
    (tmp_path / "first").mkdir()
    kernel("new", problem(tmp_path / "first", "x * x + 1"), tmp_path / "first/new")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    problem(tmp_path / "second", "x * x - 1")
    assert check(tmp_path / "second/new")[0]["rejection"]["stage"] == "result"
    (tmp_path / "second/problem.py").unlink()
    assert "cannot read" in check(tmp_path / "second/new")[1]


def test_inputs_may_have_the_names_of_a_starter_s_variables(tmp_path):
    (tmp_path / "problem.py").write_text(
        "import numpy\nSIZES = {'n': 5}\nNAMES = ('at', 'step', 'total', 'i0', 'r0')\n"
        "def inputs(n):\n    return {name: numpy.random.randn(n, 20).astype('float32') for name in NAMES}\n"
        "def reference(at, step, total, i0, r0):\n    return (at * step + total * i0 + r0).sum(1)\n"
    )
    kernel("new", tmp_path / "problem.py", tmp_path)
    verdict, _ = check(tmp_path)
    assert verdict["passed"], verdict["rejection"]


def test_a_kernelbench_problem_is_translated_and_shrunk(tmp_path):
    kernel("new", LAB / "kernelbench_block.py", tmp_path)
    verdict, _ = check(tmp_path)
    assert verdict["passed"] and verdict["too_large"] == ["batch_size=1048576 features=4096 hidden=512"]


@pytest.mark.full
def test_a6_a_kernelbench_problem_s_initial_weights_are_varied(tmp_path):
    kernel("new", LAB / "kernelbench_block.py", tmp_path)
    source = (tmp_path / "kernel.cu").read_text()
    assert "widen(norm_bias[" in source
    (tmp_path / "kernel.cu").write_text(source.replace("widen(norm_bias[", "0 * widen(norm_bias["))
    assert check(tmp_path)[0]["rejection"]["stage"] == "result"


@pytest.mark.full
def test_flashinfer_trace_and_its_dialect_give_the_same_problem(tmp_path):
    kernel("new", LAB / "trace" / DEFINITION, tmp_path / "new")
    verdict, _ = check(tmp_path / "new")
    assert verdict["passed"] and "tokens=1 with plain inputs" in [one["case"] for one in verdict["checks"]]

    shutil.copy(LAB / "trace" / DEFINITION, tmp_path / "definition.json")
    traces = (LAB / "trace/workloads/norm/norm_h96.jsonl").read_text().splitlines()
    bare = "\r\n\r\n".join(json.dumps(json.loads(line)["workload"]) for line in traces)
    (tmp_path / "workload.jsonl").write_bytes(bare.encode("utf-8-sig"))
    assert check(tmp_path / "new", "--for", tmp_path)[0] == verdict


@pytest.mark.full
def test_a_numpy_problem_is_translated_and_timed_calls_are_verified(tmp_path):
    kernel("new", LAB / "softmax.py", tmp_path)
    flags = ["--device=sim", "--count-accesses", "--set=rows=3,width=100", "--against", tmp_path]
    assert kernel("bench", tmp_path, *flags)[0]["timing"]["standing"] == "same"

    _, notes = kernel("new", problem(tmp_path, "numpy.sort(x, 1)"), tmp_path / "sorted")
    assert "an empty body" in notes and "unwritten" in check(tmp_path / "sorted")[0]["rejection"]["reason"]


def test_python_runs_a_winner_on_its_shapes_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RADDLE_WINNERS_DIR", str(tmp_path / "winners"))
    kernel("new", "rms_norm", tmp_path)
    call = "--set=rows=2,width=8,weight=f32,output=f32,eps=1e-6"
    promoted, _ = kernel("promote", tmp_path, "--device=sim", "--no-model", "--pin", call)
    # Only a kernel that differs can show that it ran.
    stored = tmp_path / "winners" / f"{promoted['winner']}.json"
    stored.write_text(stored.read_text().replace("* scale *", "* -scale *"))
    script = """
        import numpy, raddle
        with raddle.device("sim"):
            for rows in (2, 3):
                x = numpy.ones((rows, 8), "float32")
                print(round(float(raddle.nn.rms_norm(x, (8,), x[0], eps=1e-6)[0, 0])))
    """
    assert run_python(script).split() == ["-1", "1"]
