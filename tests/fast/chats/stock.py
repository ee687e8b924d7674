"""The templates in TRL's installed package, and small tools to try them with."""

import re
from functools import cache
from itertools import groupby
from pathlib import Path

import trl

from batchspec import data
from tests.helpers import warnings_of
from tests.models import byte_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
STOCK = [name for name in TEMPLATES if not name.endswith("_training")]
MARKED = [name for name in STOCK if re.search(r"\{%-?\s*generation", TEMPLATES[name])]


@cache
def tokenizer_for(name):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s'\"{}]+>", TEMPLATES[name]))), special_tokens=True)
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer


def chat(*texts, system=None):
    turns = [
        {"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)
    ]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def result(text):
    return {"role": "tool", "content": text}


def tool(name, argument, kind="string"):
    parameters = {"type": "object", "properties": {argument: {"type": kind, "description": "It"}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it", "parameters": parameters},
    }


def tokenized(rows, tokenizer, **options):
    """The examples, and the warnings."""
    examples = []
    notices = warnings_of(lambda: examples.extend(data.tokenize(rows, tokenizer, **options).to_pylist()))
    return examples, notices


def targets(example, tokenizer):
    """Each stretch of targets, as text."""
    mask = example.get("assistant_masks") or example["completion_mask"]
    stretches = groupby(zip(example["input_ids"], mask), key=lambda token: token[1])
    return [tokenizer.decode([token for token, _ in tokens]) for is_target, tokens in stretches if is_target]
