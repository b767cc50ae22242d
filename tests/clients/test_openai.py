"""The official client against the real model."""

import json
import os
import unittest
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
from served import KEY, REAL_MODEL, serve

QUESTION = "What is the capital of France?"
CAPITAL = "The capital of France is"


class City(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    name: Literal["Paris", "Oslo"]
    is_capital: bool


def user(content: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": content}]


def strict_client(address: str) -> Any:
    """A client that holds every answer and chunk to its own types."""
    return openai.OpenAI(
        base_url=f"{address}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    )


class RealModel(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.address = serve(cls, REAL_MODEL, "--served-model-name=smol", "--max-model-len=1024")
        cls.client = strict_client(cls.address)
        # The client's types for completions forbid the nulls that OpenAI itself sends in them.
        cls.lenient = openai.OpenAI(base_url=f"{cls.address}/v1", api_key=KEY, max_retries=0)
        cls.addClassCleanup(cls.client.close)
        cls.addClassCleanup(cls.lenient.close)

    address: str
    client: Any
    lenient: Any

    def chat(self, **options: Any) -> Any:
        defaults = {"model": "smol", "messages": user(QUESTION), "temperature": 0, "max_tokens": 12}
        return self.client.chat.completions.create(**defaults | options)

    def complete(self, **options: Any) -> Any:
        defaults = {"model": "smol", "prompt": CAPITAL, "temperature": 0, "max_tokens": 8}
        return self.lenient.completions.create(**defaults | options)

    def post(self, path: str, **body: Any) -> Any:
        return self.lenient.post(self.address + path, body=body, cast_to=object)

    def test_models(self) -> None:
        self.assertEqual(
            [(model.id, model.max_model_len) for model in self.client.models.list()], [("smol", 1024)]
        )
        self.assertEqual(self.client.models.retrieve("smol").id, "smol")

    def test_a_stream_joins_to_the_plain_answer(self) -> None:
        options = {"n": 2, "temperature": 1, "seed": 3, "logprobs": True}
        plain = self.chat(**options)
        *chunks, last = self.chat(**options, stream=True, stream_options={"include_usage": True})
        for whole in plain.choices:
            parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
            self.assertEqual("".join(part.delta.content or "" for part in parts), whole.message.content)
            self.assertEqual(
                [part.finish_reason for part in parts if part.finish_reason], [whole.finish_reason]
            )
            entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
            self.assertEqual(entries, whole.logprobs.content)
        self.assertEqual((last.choices, last.usage.total_tokens), ([], plain.usage.total_tokens))

    def test_content_parts(self) -> None:
        answer = self.chat().choices[0].message.content
        self.assertIn("Paris", answer)
        self.assertEqual(
            self.chat(messages=user([{"type": "text", "text": QUESTION}])).choices[0].message.content, answer
        )

    def test_seeds_repeat_and_choices_differ(self) -> None:
        def texts(seed: int) -> list[str]:
            return [choice.text for choice in self.complete(temperature=1.5, n=3, seed=seed).choices]

        first = texts(1)
        self.assertEqual(len(set(first)), 3)
        self.assertEqual(texts(1), first)
        self.assertNotEqual(texts(100), first)

    def test_stop_and_both_names_of_the_limit(self) -> None:
        whole = self.chat().choices[0].message.content
        stopped = self.chat(stop=["ance is"]).choices[0]
        self.assertEqual(
            (stopped.message.content, stopped.finish_reason), (whole.split("ance is")[0], "stop")
        )
        for limit in ({"max_tokens": 3}, {"max_tokens": None, "max_completion_tokens": 3}):
            cut = self.chat(**limit)
            self.assertEqual((cut.usage.completion_tokens, cut.choices[0].finish_reason), (3, "length"))

    def test_filters_and_penalties(self) -> None:
        greedy = self.complete().choices[0].text
        self.assertNotEqual(self.complete(temperature=5, seed=1).choices[0].text, greedy)
        for narrow in ({"top_k": 1}, {"min_p": 1}, {"top_p": 1e-4}):
            self.assertEqual(self.complete(temperature=5, seed=1, extra_body=narrow).choices[0].text, greedy)
        rut = "red blue " * 8 + "red"
        self.assertIn("blue red", self.complete(prompt=rut).choices[0].text)
        penalized = self.complete(prompt=rut, extra_body={"repetition_penalty": 10})
        self.assertNotIn("blue red", penalized.choices[0].text)

    def test_logit_bias(self) -> None:
        [token] = self.post("/tokenize", prompt=" wool")["tokens"]
        self.assertEqual(self.complete(logit_bias={token: 100}, max_tokens=2).choices[0].text, " wool wool")
        self.assertEqual(self.post("/detokenize", tokens=[token]), {"prompt": " wool"})

    def test_chat_logprobs(self) -> None:
        choice = self.chat(logprobs=True, top_logprobs=3, max_tokens=4).choices[0]
        self.assertEqual(
            b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(), choice.message.content
        )
        for entry in choice.logprobs.content:
            first, second, third = entry.top_logprobs
            self.assertEqual((first.token, first.logprob), (entry.token, entry.logprob))
            self.assertTrue(0 >= first.logprob >= second.logprob >= third.logprob)

    def test_echo_scores_the_prompt(self) -> None:
        choice = self.complete(echo=True, logprobs=2, max_tokens=2).choices[0]
        scores = choice.logprobs
        self.assertTrue(choice.text.startswith(CAPITAL))
        self.assertEqual("".join(scores.tokens), choice.text)
        self.assertEqual([score is None for score in scores.token_logprobs], [True] + [False] * 6)
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            self.assertTrue(choice.text.startswith(token, offset))
        chunks = [
            chunk.choices[0] for chunk in self.complete(echo=True, logprobs=2, max_tokens=2, stream=True)
        ]
        self.assertEqual("".join(chunk.text for chunk in chunks), choice.text)
        self.assertEqual(
            [score for chunk in chunks for score in chunk.logprobs.token_logprobs], scores.token_logprobs
        )
        self.assertEqual(self.complete(echo=True, max_tokens=0).choices[0].text, CAPITAL)

    def test_cached_tokens(self) -> None:
        prompt = list(range(1000, 1150))
        usages = [self.complete(prompt=prompt, max_tokens=1).usage for _ in range(2)]
        self.assertEqual([usage.prompt_tokens_details.cached_tokens for usage in usages], [0, 128])

    def test_json_schema(self) -> None:
        options = {"model": "smol", "messages": user(QUESTION), "temperature": 0, "max_tokens": 100}
        answer = self.client.chat.completions.parse(**options, response_format=City)
        self.assertEqual(answer.choices[0].message.parsed.name, "Paris")
        ask = user('Repeat this JSON: {"city": "Paris"}')
        anything = self.chat(messages=ask, response_format={"type": "json_object"}, max_tokens=200).choices[0]
        self.assertIsInstance(json.loads(anything.message.content), dict)

    def test_tool_choice(self) -> None:
        tools = [openai.pydantic_function_tool(City)]
        options = {
            "model": "smol",
            "messages": user(QUESTION),
            "temperature": 0,
            "max_tokens": 100,
            "tools": tools,
        }
        named = {"type": "function", "function": {"name": "City"}}
        [plain] = self.chat(**options, tool_choice=named).choices
        with self.client.chat.completions.stream(
            **options, tool_choice="required", parallel_tool_calls=False
        ) as stream:
            [streamed] = stream.get_final_completion().choices
        for choice in (plain, streamed):
            self.assertEqual((choice.finish_reason, len(choice.message.tool_calls)), ("tool_calls", 1))
        arguments = plain.message.tool_calls[0].function.arguments
        self.assertEqual(
            streamed.message.tool_calls[0].function.parsed_arguments, City.model_validate_json(arguments)
        )

    def test_responses(self) -> None:
        options = {"model": "smol", "input": QUESTION, "temperature": 0, "max_output_tokens": 100}
        plain = self.client.responses.create(**options)
        self.assertEqual(plain.output_text, self.chat(max_tokens=100).choices[0].message.content)
        with self.client.responses.stream(**options) as stream:
            deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
            self.assertEqual(
                ["".join(deltas), stream.get_final_response().output_text], [plain.output_text] * 2
            )
        self.assertEqual(self.client.responses.parse(**options, text_format=City).output_parsed.name, "Paris")

        tools = [{"type": "function", "name": "city", "parameters": City.model_json_schema()}]
        with self.client.responses.stream(
            **options, tools=tools, tool_choice={"type": "function", "name": "city"}
        ) as stream:
            [call] = stream.get_final_response().output
        self.assertEqual(set(json.loads(call.arguments)), {"name", "is_capital"})

    def test_errors(self) -> None:
        with self.assertRaises(openai.BadRequestError) as caught:
            self.complete(prompt=[5] * 1024, stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")
        with self.assertRaises(openai.BadRequestError) as caught:
            self.chat(extra_body={"min_tokens": 5})
        self.assertEqual(caught.exception.param, "min_tokens")
        with self.assertRaises(openai.NotFoundError):
            self.chat(model="other")
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()


class ReasoningTemplate(unittest.TestCase):
    """The same model, under a template that opens its reasoning for it unless told otherwise."""

    client: Any

    @classmethod
    def setUpClass(cls) -> None:
        template = Path(os.environ["RADDLE_TRL_TEMPLATES"], "qwen3_5_think.jinja")
        cls.client = strict_client(serve(cls, REAL_MODEL, f"--chat-template={template}"))
        cls.addClassCleanup(cls.client.close)

    def test_chat_template_kwargs(self) -> None:
        options = {"model": REAL_MODEL, "messages": user(QUESTION), "temperature": 0, "max_tokens": 4}
        thinking = self.client.chat.completions.create(**options).choices[0].message
        self.assertEqual((bool(thinking.reasoning), thinking.content), (True, None))
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        direct = self.client.chat.completions.create(**options, extra_body=off).choices[0].message
        self.assertEqual((hasattr(direct, "reasoning"), bool(direct.content)), (False, True))

    def test_reasoning_items(self) -> None:
        options = {"model": REAL_MODEL, "input": QUESTION, "temperature": 0, "max_output_tokens": 4}
        events = list(self.client.responses.create(**options, stream=True))
        [item] = events[-1].response.output
        deltas = [event.delta for event in events if event.type == "response.reasoning_text.delta"]
        self.assertEqual((item.type, item.content[0].text), ("reasoning", "".join(deltas)))
