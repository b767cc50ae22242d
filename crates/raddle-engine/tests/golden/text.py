"""Records what transformers makes of the inputs of the text tests.

Run it with transformers and trl installed; it rewrites the three files that it names below.
"""

import hashlib
import json
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path

import jinja2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

HERE = Path(__file__).parent


def render(template, chat):
    """The prompt for a chat, whose keys are the arguments of `apply_chat_template`."""
    arguments = {"add_generation_prompt": True, **chat}
    messages = arguments.pop("messages")
    return render_jinja_template([messages], chat_template=template, **arguments)[0][0]


# Real templates -------------------------------------------------------------------------------------

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

# Goes before each template, so that the digests hold on any day.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}"
    "{{ format | replace('%Y', '2025') | replace('%m', '03') | replace('%d', '01') | replace('%b', 'Mar') }}"
    "{% endmacro %}\n"
)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool(name, description, properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number, name, content):
    return say("tool", content, tool_call_id=f"call0000{number}", name=name)


def chats():
    system, ask = say("system", "Answer briefly."), say("user", "What is the weather in Tromsø?")
    answer, again = say("assistant", "Cold."), say("user", "And tomorrow?")
    weather = {
        "city": {"type": "string", "description": "A name such as \"Tromsø\" or 'Oslo'"},
        "unit": {"type": "string", "description": "The scale", "enum": ["°C", "°F"], "default": "°C"},
    }
    search = {
        "terms": {"type": "array", "description": "Words", "items": {"type": "string"}},
        "cutoff": {"type": "number", "description": "Least score", "minimum": 1e-07, "default": 1.0},
        "exact": {"type": "boolean", "description": "Whole words", "default": False},
        "range": {"type": "object", "description": "Years", "properties": {"to": {"type": "integer"}}},
    }
    tools = [tool("weather", "Tells if a<b & more", weather), tool("search", "Finds pages", search)]
    one = call(1, "weather", {"unit": "°C", "city": "Tromsø"})
    two = call(2, "search", {"terms": ["it's", "a\nb"], "cutoff": 0.5, "exact": True, "range": {"to": None}})
    as_text = call(1, "weather", '{"city":"Oslo"}')
    cold, pages = result(1, "weather", '{"degrees": -3.5}'), result(2, "search", "No pages.")
    called = say("assistant", "", tool_calls=[one])
    thought = say("assistant", "<think>\nIt is north.\n</think>\n\nCold.")
    reasoned = say("assistant", "Cold.", reasoning_content="It is north.")
    return {
        "plain": {"messages": [ask]},
        "system": {"messages": [system, ask]},
        "turns": {"messages": [system, ask, answer, again]},
        "finished": {"messages": [ask, answer], "add_generation_prompt": False},
        "unicode": {"messages": [say("user", " \u3000안녕 👩\u200d🔬 e\u0301 <b>&\r\n{{ x }}\\n\x1f\n")]},
        "empty": {"messages": [say("system", ""), say("user", "")]},
        "parts": {"messages": [say("user", [{"type": "text", "text": "Hello"}])]},
        "same_role_twice": {"messages": [ask, again]},
        "tools": {"messages": [ask], "tools": tools},
        "tools_system": {"messages": [system, ask], "tools": tools},
        "tool_call": {"messages": [ask, called], "tools": tools, "add_generation_prompt": False},
        "tool_result": {"messages": [system, ask, called, cold, answer, again], "tools": tools},
        "tool_values": {"messages": [ask, say("assistant", "", tool_calls=[two]), pages], "tools": tools},
        "two_calls": {
            "messages": [ask, say("assistant", "Wait.", tool_calls=[one, two]), cold, pages],
            "tools": tools,
        },
        "null_content": {"messages": [ask, say("assistant", None, tool_calls=[one]), cold], "tools": tools},
        "text_arguments": {
            "messages": [ask, say("assistant", "", tool_calls=[as_text]), cold],
            "tools": tools,
        },
        "thinking_on": {"messages": [ask, thought, again], "enable_thinking": True},
        "thinking_off": {"messages": [ask, reasoned, again], "enable_thinking": False},
        "thinking_kept": {"messages": [ask, reasoned], "add_generation_prompt": False},
    }


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def outcome(template, chat):
    """The start of the prompt's SHA-256; `refused` for `raise_exception`; `-` where Python breaks."""
    try:
        return digest(render(FIXED_CLOCK + template, SPECIAL_TOKENS | chat))
    except (jinja2.TemplateError, TypeError) as error:
        return "refused" if type(error) is jinja2.TemplateError else "-"


def real_templates():
    folder = Path(distribution("trl").locate_file("trl/chat_templates"))
    templates = {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}
    return {
        "special_tokens": SPECIAL_TOKENS,
        "fixed_clock": FIXED_CLOCK,
        "chats": chats(),
        "outcomes": {
            name: " ".join(outcome(template, chat) for chat in chats().values())
            for name, template in templates.items()
        },
    }


# The template language ------------------------------------------------------------------------------

SNIPPETS = [
    "{% for m in messages[::-1] %}{{ m.content.split(' ')[-1] if m.role.startswith('u') }}|{% endfor %}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}{{ i }}"
    "{% endfor %}",
    "  {% if true %}\n  a\n  {% endif %}\n  {# note #}\nb\n\n",
    "{% if true %}\r\na\rb\r\n{% endif %}\r\n{{ 'c\r\nd' }}\r\n",
    "a {%- generation -%} b {% set x = 1 %}\n  {% endgeneration %}\n{{ x }}{{ '{% generation %}' }}",
    "{{ object | tojson }}",
    "{{ object | tojson(sort_keys=true, ensure_ascii=true) }} {{ '😊\x7f' | tojson(true) }}",
    "{{ mixed | tojson(indent=2) }} {{ object | tojson(indent=0) }} {{ object | tojson(indent='\t') }}",
    "{{ mixed | tojson(separators=(',', ':')) }} {{ object | tojson(false, none, [';', '=']) }}",
    "{{ {1: 2, none: 0.5, false: (1, 2)} | tojson }} {{ floats | tojson }} {{ strings | tojson }}",
    "{{ true }} {{ none }} {{ missing }} {{ mixed }} {{ (1,) }} {{ (1, 'a') }} {{ 'x' ~ none ~ object }}",
    "{{ floats }} {% for x in floats %}{{ x }} {{ x | string }} {% endfor %}{{ 4 / 2 }} {{ 7 // 2 }}",
    "{{ strings }}",
    "{% for x in [none, 'a', object, mixed, 1, gone] %}{{ x is iterable }}{{ x is sequence }} {% endfor %}",
    "{{ ' \x1fa\u3000' | trim }}|{{ '\x1c a '.lstrip() }}|{{ 'xax'.strip('x') }}|{{ 'a\n\n'.rstrip('\n') }}",
    "{% for k, v in object.items() %}{{ k.upper() }}={{ v }};{% endfor %}{{ object.get('q', 3) }}",
    "{{ tools }} {{ documents }} {{ add_generation_prompt }}",
]


def snippets():
    chat = {
        "messages": [say("user", "one two"), say("assistant", "three"), say("user", "four five")],
        "object": {"z": "a<b & é", "a": 1},
        "mixed": [True, None, {}, [], {"k": [1, -2.5]}],
        "floats": [0.0, 1.0, 0.1, 1e-4, 1e-5, 1.5e-7, 1e15, 1e16, -1.25e100],
        "strings": ["it's", "'\"\\", "\t\n\x00\x08\x7f", "é e\u0301 😊", "\xa0\u200d\U000e0001"],
    }
    return {"chat": chat, "prompts": {template: render(template, chat) for template in SNIPPETS}}


# Token ids ------------------------------------------------------------------------------------------

TEXTS = ["a b", " a  1\n\n12", "What is 3333+777? a->b", "<s>a</s> b<|endoftext|>", "e\u0301 <x> <pad>b", ""]


def bpe(alphabet, merges, **options):
    tokens = [*alphabet, *(left + right for left, right in merges), "What"]
    return Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))


def byte_level():
    """SmolLM2's pipeline, with Llama 3's `ignore_merges`."""
    merges = [("Ġ", "Ġ"), ("Ċ", "Ċ"), ("Ġ", "a"), ("3", "3"), ("1", "2"), ("-", ">"), ("Ã", "©")]
    tokenizer = bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges, ignore_merges=True)
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<s>", "</s>"])
    return tokenizer


def sentencepiece():
    """Llama 2's pipeline."""
    special = ["<unk>", "<s>", "</s>"]
    alphabet = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab"]
    tokenizer = bpe(alphabet, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def folders():
    """A base tokenizer, a model type and the other files, for each way in which these change ids."""

    def config(name, **settings):
        return {"tokenizer_config.json": {"tokenizer_class": name, **settings}}

    plain = "PreTrainedTokenizerFast"
    added = {"267": {"content": "<x>", "lstrip": True, "special": False}}
    old_files = {
        "special_tokens_map.json": {"eos_token": {"content": "</s>"}, "pad_token": "<pad>"},
        "added_tokens.json": {"<x>": 267},
    }
    return [
        ("byte_level", "llama", {}),
        ("byte_level", "llama", config(plain, bos_token="<s>", eos_token="</s>", add_bos_token=True)),
        ("byte_level", "llama", config("GPT2Tokenizer")),
        ("byte_level", "llama", config("GPT2TokenizerFast", add_prefix_space=True, eos_token=None)),
        ("byte_level", "mistral", config("GPT2Tokenizer")),
        ("byte_level", "qwen2", config("Qwen2Tokenizer")),
        ("byte_level", "qwen2", config("LlamaTokenizerFast", eos_token="</s>")),
        ("byte_level", "qwen3", {}),
        ("byte_level", "qwen3", config("GPT2Tokenizer")),
        ("byte_level", "qwen3", config("TokenizersBackend")),
        ("byte_level", "llama", config(plain, added_tokens_decoder=added, pad_token="<pad>")),
        ("byte_level", "llama", config(plain, added_tokens_decoder=added) | old_files),
        ("byte_level", "llama", config(plain, eos_token="<s>") | old_files),
        ("byte_level", "llama", config(plain, additional_special_tokens=["<pad>", "<x>"])),
        ("byte_level", "llama", config(plain, extra_special_tokens={"x_token": "<x>"}, pad_token="<pad>")),
        ("byte_level", "llama", config(plain, split_special_tokens=True)),
        ("sentencepiece", "llama", config("LlamaTokenizer", add_bos_token=False, add_eos_token=True)),
        ("sentencepiece", "llama", config("LlamaTokenizerFast", legacy=True)),
        ("sentencepiece", "llama", config("LlamaTokenizer", add_prefix_space=False)),
        ("sentencepiece", "mistral", config("LlamaTokenizer", eos_token="</s>")),
    ]


def token_ids():
    bases = {"byte_level": byte_level(), "sentencepiece": sentencepiece()}
    cases = []
    for base, model_type, files in folders():
        files = {"config.json": {"model_type": model_type}, **files}
        with tempfile.TemporaryDirectory() as folder:
            bases[base].save(f"{folder}/tokenizer.json")
            for name, content in files.items():
                Path(folder, name).write_text(json.dumps(content))
            tokenizer = AutoTokenizer.from_pretrained(folder)
        ids = [tokenizer.encode(text) for text in TEXTS]
        decoded = tokenizer.decode(ids, skip_special_tokens=True)
        cases.append(
            {"base": base, "files": files, "eos": tokenizer.eos_token_id, "ids": ids, "decoded": decoded}
        )
    saved = {name: json.loads(tokenizer.to_str()) for name, tokenizer in bases.items()}
    return {"bases": saved, "texts": TEXTS, "cases": cases}


def save(name, content):
    """Writes one line for each entry of each section, which keeps the file short and its diffs clear."""

    def section(value):
        if isinstance(value, dict):
            return "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n}"
        if isinstance(value, list):
            return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        return json.dumps(value)

    content = {"made_with": f"transformers {version('transformers')}, trl {version('trl')}", **content}
    sections = ",\n".join(f"{json.dumps(key)}: {section(value)}" for key, value in content.items())
    (HERE / name).write_text("{\n" + sections + "\n}\n")


if __name__ == "__main__":
    save("real_templates.json", real_templates())
    save("template_language.json", snippets())
    save("token_ids.json", token_ids())
