"""`raddle serve` on a free port, for the tests of other people's clients."""

import os
import re
import subprocess
import unittest
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "sk-test"


def serve(case: type[unittest.TestCase], model: object, *flags: str) -> str:
    """The address of a server that lasts as long as the tests of `case`."""
    command = [os.environ["RADDLE_BINARY"], "serve", str(model), "--device=cpu", "--port=0", *flags]
    process = subprocess.Popen([*command, f"--api-key={KEY}"], stderr=subprocess.PIPE, text=True)
    case.addClassCleanup(process.communicate)
    case.addClassCleanup(process.terminate)
    log = ""
    for line in process.stderr or []:
        log += line
        if ready := re.search(r"ready at (\S+)", line):
            return ready[1]
    raise RuntimeError(f"the server did not start:\n{log}")
