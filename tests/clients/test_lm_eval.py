"""lm-eval's `local-completions` against the scores of its transformers back end."""

import json
import os
import unittest
from unittest import mock

from lm_eval_task import EXPECTED, evaluate
from served import KEY, REAL_MODEL, serve

# Both sides compute in f32, and a score sums at most a few tokens.
TOLERANCE = 0.002


class LmEval(unittest.TestCase):
    def test_scores_are_those_of_transformers(self) -> None:
        address = serve(type(self), REAL_MODEL, "--dtype=f32")
        with mock.patch.dict(os.environ, OPENAI_API_KEY=KEY):
            ours = evaluate(
                "local-completions", {"model": REAL_MODEL, "base_url": f"{address}/v1/completions"}
            )
        expected = json.loads(EXPECTED.read_text(encoding="utf-8"))
        for field in ("accuracy", "greedy", "texts"):
            self.assertEqual(ours[field], expected[field])
        error = max(abs(a - b) for a, b in zip(ours["logprobs"], expected["logprobs"], strict=True))
        print(f"lm-eval: accuracy {ours['accuracy']}, largest difference in log-probability {error:.5f}")
        self.assertLess(error, TOLERANCE)
