"""A trainer's chats, tokenized by batchspec's reader and not by TRL.

The reader finds the answers under any template, applies the messages' flags, and keeps every answer's reasoning.
"""

from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchspec.data.library import RecordTokenizer, records_of
from batchspec.data.readers.detection import SAMPLE_ROWS
from batchspec.fast.chats.encoding import Tokenizing
from batchspec.fast.core.arrow import is_in_arrow
from batchspec.spec import CONTRACT_VERSION
from batchspec.spec.columns import IGNORE, TARGET_MASKS
from batchspec.train.trainers.columns import SOURCE, columns_of, first_examples, is_stream


def holds_chats(dataset: Any) -> bool:
    """False for a data set with a transform too, which TRL refuses with its own advice."""
    if not (is_stream(dataset) or is_in_arrow(dataset)) or "input_ids" in columns_of(dataset):
        return False
    [first] = first_examples(dataset, 1) or [{}]
    return any(isinstance(first.get(name), list) for name in ("messages", "conversations", "prompt"))


def tokenize_chats(dataset: Any, tokenizer: Any, args: Any, answers_only: bool) -> Any:
    """A data set or a stream of chats, as documents with ``labels``."""
    if args.completion_only_loss is False and {"prompt", "completion"} <= set(columns_of(dataset)):
        dataset = dataset.map(_as_one_chat, remove_columns=["prompt", "completion"])
    how = Tokenizing(tokenizer=tokenizer, assistant_only_loss=answers_only)
    convert = RecordTokenizer(how, first_examples(dataset, SAMPLE_ROWS))
    mapping = {"batched": True, "with_indices": True, "remove_columns": columns_of(dataset)}
    mapping["fn_kwargs"] = {"convert": convert, "version": CONTRACT_VERSION}
    if is_stream(dataset):
        dataset = dataset.map(_tokenize_batch, **mapping)
    else:
        with args.main_process_first(desc="tokenizing"):  # The other ranks then find the result in the cache.
            dataset = dataset.with_format("arrow").map(
                _tokenize_batch, num_proc=args.dataset_num_proc, **mapping
            )
        dataset = dataset.with_format(None)
        convert.warn()
    return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset


def _as_one_chat(example: dict[str, Any]) -> dict[str, Any]:
    return {"messages": example["prompt"] + example["completion"]}


def _tokenize_batch(batch: Any, indices: list[int], convert: RecordTokenizer, version: str) -> Any:
    """A chat may become several documents, and each keeps its source. `version` tells old results in a cache apart."""
    is_table = isinstance(batch, pa.Table)
    records = records_of(batch) if is_table else (dict(zip(batch, values)) for values in zip(*batch.values()))
    tables, first = [], indices[0]
    for source, group in groupby(records, lambda record: record.pop(SOURCE, None)):
        of_source = list(group)
        table = _with_labels(convert(of_source, first))
        first += len(of_source)
        if SOURCE in (batch.column_names if is_table else batch):
            table = table.append_column(
                SOURCE, pa.array([None if source is None else str(source)] * len(table), pa.string())
            )
        tables.append(table)
    return pa.concat_tables(tables) if is_table else pa.concat_tables(tables).to_pydict()


def _with_labels(table: pa.Table) -> pa.Table:
    """Only some batches may need a mask, so all get labels in its place."""
    ids = table["input_ids"].combine_chunks()
    labels = ids.flatten().cast(pa.int32())
    for name in set(TARGET_MASKS) & set(table.column_names):
        is_target = pc.not_equal(table[name].combine_chunks().flatten(), 0)
        labels, table = pc.if_else(is_target, labels, pa.scalar(IGNORE, pa.int32())), table.drop_columns(name)
    return table.append_column("labels", type(ids).from_arrays(ids.offsets, labels))
