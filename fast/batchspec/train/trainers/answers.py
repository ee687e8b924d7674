"""``assistant_only_loss`` under any template: batchspec's reader tokenizes the chats, and not TRL."""

from typing import Any

import datasets
import pyarrow as pa

from batchspec.data.library import RecordTokenizer, tokenize
from batchspec.fast.chats.encoding import Tokenizing
from batchspec.spec import InputError
from batchspec.spec.columns import TARGET_COLUMNS
from batchspec.train.trainers.columns import SAMPLE, SOURCE, columns_of, first_examples, is_stream


def tokenize_answers(dataset: Any, tokenizer: Any, args: Any, mixed: bool) -> Any:
    """A data set or a stream of chats, as tokens whose targets are the answers."""
    columns = columns_of(dataset)
    if args.completion_only_loss is False and "prompt" in columns and "completion" in columns:
        dataset = dataset.map(_as_one_chat, remove_columns=["prompt", "completion"])
    if "input_ids" not in columns:
        if is_stream(dataset):
            records = RecordTokenizer(Tokenizing(tokenizer=tokenizer), first_examples(dataset, SAMPLE))
            options = {"fn_kwargs": {"records": records}, "remove_columns": columns_of(dataset)}
            dataset = dataset.map(_tokenize_batch, batched=True, with_indices=True, **options)
        elif mixed and SOURCE in columns:
            dataset = datasets.Dataset(_tokenize_sources(dataset, tokenizer))
        else:
            dataset = datasets.Dataset(tokenize(dataset, tokenizer))
    if not set(TARGET_COLUMNS) & set(columns_of(dataset)):
        raise InputError(
            "assistant_only_loss needs chats, and this data has no answers. Turn it off.", "COLL-2"
        )
    return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset


def _as_one_chat(example: dict[str, Any]) -> dict[str, Any]:
    return {"messages": example["prompt"] + example["completion"]}


def _tokenize_batch(
    batch: dict[str, list[Any]], indices: list[int], records: RecordTokenizer
) -> dict[str, Any]:
    examples = [dict(zip(batch, values)) for values in zip(*batch.values())]
    columns: dict[str, Any] = records(examples, indices[0]).to_pydict()
    return columns


def _tokenize_sources(dataset: "datasets.Dataset", tokenizer: Any) -> pa.Table:
    """A chat may become several documents, so each source is tokenized alone and then named again."""
    tables = []
    for name in dataset.unique(SOURCE):
        own = dataset.filter(lambda source, name=name: source == name, input_columns=SOURCE)
        table = tokenize(own.remove_columns(SOURCE), tokenizer)
        tables.append(table.append_column(SOURCE, pa.array([name] * len(table))))
    return pa.concat_tables(tables, promote_options="default")
