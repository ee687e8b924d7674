"""From conversations to ids and targets."""

import tempfile
from pathlib import Path

import datasets
import numpy as np
import transformers
import trl

from batchspec import data
from tests.benchmarks.tools import best_times, lognormal, speedup
from tests.models import llama

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def conversations(tokenizer, count, turns):
    words = [
        word[1:]
        for word in sorted(tokenizer.get_vocab())
        if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
    ]
    random, lengths = np.random.default_rng(0), iter(lognormal(count * turns, 1000, mu=4.0))

    def message(role):
        return {
            "role": role,
            "content": " ".join(words[word] for word in random.integers(0, len(words), next(lengths))),
        }

    return [
        {"messages": [message(("user", "assistant")[turn % 2]) for turn in range(turns)]}
        for _ in range(count)
    ]


def load():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.model_max_length = 10**9
    return tokenizer


def preparation(arguments, count=4000):
    """data.tokenize under the stock template, against SFTTrainer's preparation under its marked twin."""
    tokenizer = load()
    dataset, model = (
        datasets.Dataset.from_list(conversations(tokenizer, count, 6)),
        llama(vocab_size=len(tokenizer)),
    )
    config = trl.SFTConfig(
        tempfile.gettempdir(), assistant_only_loss=True, max_length=None, use_cpu=True, bf16=False
    )
    for name in ("smollm2", "qwen2_5"):
        stock, tokenizer.chat_template = (
            (TEMPLATES / f"{name}{ending}.jinja").read_text() for ending in ("", "_training")
        )

        def ours(stock=stock):
            return data.tokenize(dataset, tokenizer, chat_template=stock)

        def theirs():
            return trl.SFTTrainer(
                model, config, train_dataset=dataset, processing_class=tokenizer
            ).train_dataset

        line_break = tokenizer.encode("\n")[0]  # The twin also trains on the one after the end token.
        for example, expected in zip(ours().to_pylist(), theirs(), strict=True):
            assert example["input_ids"] == expected["input_ids"]
            assert example["assistant_masks"] == [
                label not in (-100, line_break) for label in expected["labels"]
            ]
        speedup(f"{count:,} chats of 6 turns, {name}", *best_times(ours, theirs, rounds=2), at_least=1)


def trees(arguments, count=100, turns=24):
    """data.tokenize on chats under Qwen3's template, against SFTTrainer's preparation of one record an answer."""
    tokenizer = load()
    tokenizer.chat_template = (TEMPLATES / "qwen3.jinja").read_text()
    chats = conversations(tokenizer, count, turns)
    for chat in chats:
        for question, answer in zip(chat["messages"][::2], chat["messages"][1::2]):
            answer["content"] = f"<think>\n{question['content']}\n</think>\n\n{answer['content']}"
    records = datasets.Dataset.from_list(
        [
            {"prompt": chat["messages"][:number], "completion": chat["messages"][number : number + 1]}
            for chat in chats
            for number in range(1, turns, 2)
        ]
    )
    dataset, model = datasets.Dataset.from_list(chats), llama(vocab_size=len(tokenizer))
    config = trl.SFTConfig(tempfile.gettempdir(), max_length=None, use_cpu=True, bf16=False)

    def ours():
        return data.tokenize(dataset, tokenizer)

    def theirs():
        return trl.SFTTrainer(model, config, train_dataset=records, processing_class=tokenizer).train_dataset

    assert ours()["input_ids"].to_pylist() == list(theirs()["input_ids"])
    speedup(f"{count:,} reasoning chats of {turns} turns", *best_times(ours, theirs, rounds=2), at_least=2)


BENCHMARKS = [preparation, trees]
