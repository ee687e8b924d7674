"""Ten times the size takes at most about twelve times the time and the memory, for each size that a user controls."""

import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchspec import data, fast
from batchspec.spec import OptionError
from tests.benchmarks.bench_chats import TEMPLATES, conversations, load
from tests.benchmarks.tools import best_times, cost, lognormal, report, token_lists, touched_bytes

MOST = 12
LEAST_BYTES = 2**22  # Below this, the allocators' own steps are all that shows.


def tenfold(name, size, prepare, rounds=2):
    """`prepare` takes a size, and gives the call to measure."""
    large, small = prepare(10 * size), prepare(size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        small()
        memory = [max(touched_bytes(call), LEAST_BYTES) for call in (large, small)]
        cost(f"{name}, from {size:,}: time", *best_times(large, small, rounds=rounds), at_most=MOST)
    detail = " against ".join(f"{own / 2**20:,.0f} MiB" for own in memory)
    report(f"{name}, from {size:,}: memory", memory[0] / memory[1], at_most=MOST, detail=detail)


def turns(arguments, size=60, chats=2):
    """data.tokenize on chats of ten times the turns."""
    tokenizer, split = load(), {"cut_turns": "split", "max_length": 1536}

    def prepare(turns, reasoning="", **options):
        rows = conversations(tokenizer, chats, turns)
        for answer in (message for row in rows for message in row["messages"][1::2] if reasoning):
            answer["reasoning_content"] = reasoning
        return partial(data.tokenize, rows, tokenizer, **options)

    tenfold("whole", size, prepare)
    tenfold("split", size, partial(prepare, **split))
    qwen3 = {"reasoning": "Let me see.", "chat_template": (TEMPLATES / "qwen3.jinja").read_text()}
    tenfold("split, with reasoning", size, partial(prepare, **qwen3, **split))


def messages(arguments, size=80_000):
    """data.tokenize on an answer of ten times the characters."""
    tokenizer = load()
    for name, start, unit in (
        ("words", "", "so on and "),
        ("one word", "qz", "j"),
        ("tags", "", "<a><|im_end|>"),
    ):

        def prepare(length, start=start, unit=unit):
            answer = {"role": "assistant", "content": start + unit * (length // len(unit))}
            return partial(
                data.tokenize, [{"messages": [{"role": "user", "content": "Go"}, answer]}], tokenizer
            )

        tenfold(name, size, prepare)
        texts = (start + unit * (length // len(unit)) for length in (10 * size, size))
        alone = (partial(tokenizer.backend_tokenizer.encode_batch, [text]) for text in texts)
        cost(f"{name}: the Rust tokenizer's own time", *best_times(*alone, rounds=2))


def sequences(arguments, size=8192):
    """plan_micro_batches on ten times the sequences in a step."""

    def prepare(count, mu, max_tokens, ranks):
        return partial(fast.plan_micro_batches, lognormal(count, 4096, mu=mu), max_tokens, world_size=ranks)

    for mu, max_tokens, ranks in (
        (5.8, 16_384, 1),
        (5.8, 16_384, 8),
        (6.5, 4096, 1),
        (6.5, 16_384, 1),
        (6.5, 16_384, 8),
    ):
        case = partial(prepare, mu=mu, max_tokens=max_tokens, ranks=ranks)
        tenfold(f"mu {mu}, {max_tokens:,} tokens, {ranks} ranks", size, case, rounds=9)


def shards(arguments, size=200):
    """data.read and one batch, on ten times the small Arrow files."""
    table = pa.table({"input_ids": token_lists(lognormal(32, 512))[1]})
    with tempfile.TemporaryDirectory() as root:

        def prepare(count):
            (folder := Path(root, str(count))).mkdir()
            for number in range(count):
                with pa.ipc.new_stream(str(folder / f"{number}.arrow"), table.schema) as writer:
                    writer.write_table(table)
            collator = fast.SFTCollator(0, return_tensors="np")
            return lambda: collator.gather(data.read(folder), np.arange(8) * count)

        tenfold("files", size, prepare)


def steps(arguments, size=100_000):
    """A MixedSampler of ten times the steps: its last step, and its refusal of a run past max_passes."""
    lengths = {"web": lognormal(20_000), "code": lognormal(5000, mu=6.5)}
    mixture = partial(fast.MixedSampler, lengths, {"web": 0.7, "code": 0.3}, 2048, 8)

    def refuse(count):
        with suppress(OptionError):
            mixture(steps=count, max_passes=1)
            raise AssertionError("it is not refused")

    tenfold(
        "the last step", size, lambda count: lambda: mixture(steps=count, max_passes=count).step(count - 1)
    )
    tenfold("the refusal", 10 * size, lambda count: partial(refuse, count))


BENCHMARKS = [turns, messages, sequences, shards, steps]
