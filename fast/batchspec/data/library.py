"""The reader and the tokenizing, as functions."""

import os
import re
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchspec.data.engines import Engine
from batchspec.data.readers.blocks import TableBlock
from batchspec.data.readers.corpus import ReadOptions, no_progress, read_corpora
from batchspec.data.readers.detection import SAMPLE_ROWS
from batchspec.data.readers.finding.inputs import Inputs, find_files, list_entries
from batchspec.data.readers.finding.mirrors import Fetching
from batchspec.data.readers.finding.walking import Reason
from batchspec.data.readers.origins import CorpusOrigins
from batchspec.data.readers.schemas import widened, widest_schema
from batchspec.data.readers.source import SampleBy
from batchspec.data.readers.stores import open_stores
from batchspec.data.readers.texts import detect_text
from batchspec.data.readers.tokens.layouts import TokenType
from batchspec.data.remote.urls import StorageOptions, locate
from batchspec.data.writers.output import TMPDIR_ADVICE, writing_to
from batchspec.fast import TokenStore
from batchspec.fast.chats.cutting import CutTurns
from batchspec.fast.chats.encoding import AnyTokenizer, Tokenizing
from batchspec.fast.collation.tally import remove_folder
from batchspec.fast.core.arrow import is_in_arrow, visible_columns
from batchspec.fast.core.notes import DIVIDED, Notes, passed_over_sentences
from batchspec.fast.core.records import BadRow, Record
from batchspec.fast.storage.stamps import Watch, unchanged
from batchspec.runtime.garbage import rare_collections
from batchspec.spec import BatchSpecWarning, InputError, OptionError
from batchspec.spec.shapes import Example

_IDENTIFIER = re.compile(
    r"(.*_)?(id|idx|index|uuid)", re.IGNORECASE
)  # Nobody expects such a column in a batch.
_BATCH_ROWS = 1024


def read(
    inputs: Inputs,
    *,
    tokenizer: "AnyTokenizer | None" = None,
    eos_token: str | None = None,
    text_column: str | None = None,
    chat_template: str | None = None,
    assistant_only_loss: bool = True,
    whole_chats: bool = False,
    max_length: int | None = None,
    cut_turns: CutTurns | None = None,
    rename: Mapping[str, str] | None = None,
    sample_by: SampleBy | None = None,
    columns: Sequence[str] | None = None,
    skip_bad_rows: bool = False,
    separator_id: int | None = None,
    token_type: TokenType | None = None,
    split: str | None = None,
    storage_options: StorageOptions | None = None,
) -> TokenStore:
    """Read files as the commands do, into a memory-mapped store.

    Arrow, Megatron and token files are mapped where they lie. Others are spooled to the temporary folder, for as
    long as the store lives. What ``batchspec tokenize`` wrote opens from its manifest, and each shard is mapped or
    fetched when it is needed. The arguments that are not listed here are as in `tokenize`.

    Args:
        inputs: Files, folders or globs, here or at URLs.
        sample_by: Of plain text, what one document is: a whole ``"document"`` (the default), a ``"paragraph"`` or a
            ``"line"``.
        columns: Of rows that have ``input_ids``, the per-token columns to keep beside it. By default, all.
        skip_bad_rows: Pass over broken rows, with a warning that counts them.
        separator_id: The token between the documents, for token files that do not store where they end.
        token_type: The type of the tokens, such as ``"uint16"``, for token files that do not state it.
        split: Of inputs that hold several splits, the one to read, such as ``"train"``, or ``"all"``.
        storage_options: What fsspec needs to reach the URLs, such as keys or an endpoint.
    """
    tokenizing = None
    if tokenizer is not None:
        tokenizing = Tokenizing(
            tokenizer=tokenizer,
            eos_token=eos_token,
            text_column=text_column,
            chat_template=chat_template,
            assistant_only_loss=assistant_only_loss,
            whole_chats=whole_chats,
            cut_turns=cut_turns,
            cut_length=max_length,
        )
    elif eos_token or text_column or chat_template or whole_chats or max_length or cut_turns:
        raise OptionError(
            "eos_token, text_column, chat_template, whole_chats, max_length and cut_turns need a tokenizer. Pass one."
        )
    options = ReadOptions(
        tokenizing=tokenizing,
        rename=rename,
        sample_by=sample_by,
        columns=columns,
        skip_bad_rows=skip_bad_rows,
        separator_id=separator_id,
        token_type=token_type,
    )
    entries = list_entries(inputs, split)
    if all(option is None for option in (rename, sample_by, columns, separator_id, token_type, cut_turns)):
        stores = open_stores([locate(entry, storage_options) for entry in entries], split)
        if stores is not None:
            return stores
    found, holds = find_files(entries, split, storage_options), ExitStack()
    folder = Path(tempfile.mkdtemp(prefix="batchspec-"))
    holds.callback(remove_folder, folder, os.getpid())
    in_cache = holds.enter_context(ExitStack())
    try:
        with writing_to(folder.parent, TMPDIR_ADVICE):
            sources = found.sources(folder, Fetching(in_cache))
            with unchanged([stamp for source in sources for stamp in source.stamps]):
                [corpus] = read_corpora([sources], options, folder, Engine(), no_progress)
                origins = CorpusOrigins(
                    corpus.origins, tokenizing.name if tokenizing and corpus.is_text else None
                )
                store = TokenStore(corpus.table, watch=Watch(corpus.stamps()), origins=origins)
    except BaseException:
        holds.close()
        raise
    weakref.finalize(corpus, holds.close)
    if not any(
        os.path.islink(stamp.path) for stamp in store.stamps
    ):  # What was fetched is spooled, and not mapped.
        in_cache.close()
    if corpus.bad_rows:
        message = f"{corpus.bad_rows:,} bad rows were skipped. The first is {corpus.faults[0]}."
        warnings.warn(message, BatchSpecWarning, stacklevel=2)
    passed_over = found.passed_over_by_reason()
    for expected in (Reason.METADATA, Reason.SPLIT):
        passed_over.pop(expected.value, None)
    for sentence in passed_over_sentences(passed_over):
        warnings.warn(sentence, BatchSpecWarning, stacklevel=2)
    _warn(corpus.notes, corpus.left_out)
    return store


def _warn(notes: Notes, left_out: list[str], stacklevel: int = 3) -> None:
    left_out = [name for name in left_out if not _IDENTIFIER.fullmatch(name)]
    columns = [f"Columns left out: {', '.join(map(repr, left_out))}."] if left_out else []
    for sentence in notes.sentences(but=DIVIDED) + columns:
        warnings.warn(sentence, BatchSpecWarning, stacklevel=stacklevel)


def tokenize(
    examples: Iterable[Example],
    tokenizer: AnyTokenizer,
    *,
    eos_token: str | None = None,
    text_column: str | None = None,
    chat_template: str | None = None,
    assistant_only_loss: bool = True,
    whole_chats: bool = False,
    max_length: int | None = None,
    cut_turns: CutTurns | None = None,
    rename: Mapping[str, str] | None = None,
) -> pa.Table:
    """Tokenize examples as TRL's trainers do, in memory. A record that cannot be trained on rightly is refused.

    Args:
        examples: A ``Dataset`` or any dicts, in the layouts of the guide to chats.
        tokenizer: A transformers tokenizer, a model's name, or a path.
        eos_token: The end token that is appended to plain text, if not the tokenizer's own.
        text_column: The column to tokenize, if it has another name.
        chat_template: A Jinja template, if not the tokenizer's own.
        assistant_only_loss: For conversations, write ``assistant_masks``, so that only the answers are targets.
        whole_chats: Render each conversation once, as one document, even if the template then leaves out reasoning.
            By default, each answer has the context in which the model writes it. A chat whose past the template
            rewrites then becomes several documents, which share a value in the column ``prefix_group``.
        max_length: The most tokens in an example, for `cut_turns`.
        cut_turns: What to keep of a longer conversation: whole exchanges from one end, with ``"keep_start"`` or
            ``"keep_end"``, or all of them in several examples, with ``"split"``.
        rename: New names for keys, or for roles, such as ``{"problem": "instruction", "solution": "output"}``.

    Returns:
        A table for ``TokenStore.from_arrow`` or ``datasets.Dataset``.
    """
    how = Tokenizing(
        tokenizer=tokenizer,
        eos_token=eos_token,
        text_column=text_column,
        chat_template=chat_template,
        assistant_only_loss=assistant_only_loss,
        whole_chats=whole_chats,
        cut_turns=cut_turns,
        cut_length=max_length,
    )
    rest = _records(examples)
    sample = list(islice(rest, SAMPLE_ROWS))
    records, convert = chain(sample, rest), RecordTokenizer(how, sample, rename)
    tables = [convert([], 0)]
    with rare_collections():
        while batch := list(islice(records, _BATCH_ROWS)):
            tables.append(convert(batch, (len(tables) - 1) * _BATCH_ROWS))
    convert.warn()
    schema = widest_schema([table.schema for table in tables])
    for number, table in enumerate(tables):
        if table.schema != schema:  # Only later rows needed a mask.
            tables[number] = pa.concat_tables(
                [schema.empty_table(), *(widened(rows, schema) for rows in table.to_batches())]
            )
    return pa.concat_tables(tables).select([name for name in schema.names if name not in convert.needless()])


class RecordTokenizer:
    """Turns batches of records into tables of examples, as `tokenize` does. It pickles, so it can serve a stream.

    A table has ``prefix_group`` if the first records hold chats, and a mask if they or its own records need one.

    Args:
        sample: The first records, which tell the layout.
    """

    def __init__(
        self, how: Tokenizing, sample: Sequence[Example], rename: Mapping[str, str] | None = None
    ) -> None:
        shape = detect_text(list(map(dict, sample)), how, "the data", rename)
        if shape is None:
            raise InputError("the examples are tokenized already. Pass them to TokenStore as they are.")
        self._shape, self._notes = shape, Notes()
        self._columns: dict[str, None] = {}
        self._used: set[str] = set()

    def __call__(self, records: Sequence[Record], first: int) -> pa.Table:
        """`first` is the number of the first record in its data set."""
        rows = []
        for index, record in enumerate(records, first):
            try:
                rows.append(self._shape.check(record, f"example {index}")._replace(number=index))
            except BadRow as fault:
                raise InputError(f"example {index}: {fault}. Mend it, or filter it out.") from None
            self._columns |= dict.fromkeys(record)
            self._used |= rows[-1].used
        return self._shape.convert(rows, self._notes)

    def needless(self) -> list[str]:
        """The columns that say nothing about the records so far."""
        return self._shape.needless(self._notes)

    def warn(self) -> None:
        """Name what did not reach the tokens so far."""
        _warn(self._notes, [name for name in self._columns if name not in self._used], stacklevel=4)


def _records(examples: Any) -> Iterator[Record]:
    """A data set's rows are taken from Arrow, whose types tell which nulls were never in the data."""
    if not is_in_arrow(examples) or isinstance(examples, pa.Table):
        yield from map(dict, examples)
        return
    for table in examples.select_columns(visible_columns(examples)).with_format("arrow").iter(1024):
        yield from records_of(table)


def records_of(table: pa.Table) -> Iterator[Record]:
    for _, record in TableBlock(table, "the data", 0, 0).records():
        if isinstance(record, BadRow):
            raise InputError(f"{record}. Save the data set again.")
        yield record
