"""Packing Hugging Face data sets."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from batchspec.fast.core.arrow import ArrowColumn, is_in_arrow, row_indices, visible_columns
from batchspec.fast.core.gathering import lengths_of, read_columns
from batchspec.fast.core.masks import refuse_masks_in_table
from batchspec.fast.core.rows import divide
from batchspec.fast.datasets.windows import gives_arrow
from batchspec.fast.planning.packer import Packer, packing_notices
from batchspec.fast.planning.packing import refuse_overlong
from batchspec.spec import CONTRACT_VERSION, BatchSpecWarning, InputError, Ledger, OptionError, faults
from batchspec.spec.columns import SFT_COLUMNS
from batchspec.spec.errors import require
from batchspec.spec.options.checks import as_integer, as_python, check_choice, check_integer
from batchspec.spec.options.collation import Policy, read_extra_columns
from batchspec.spec.options.packing import Overlong, PackingOptions, TruncationMode
from batchspec.spec.strategies import StrategyName
from batchspec.spec.streams import WINDOW

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

AnyDataset: TypeAlias = "Dataset | DatasetDict | IterableDataset | IterableDatasetDict"

_CACHE_CHUNK_TOKENS = 2**24
_MAP_OPTIONS = (
    *("batch_size", "num_proc", "remove_columns", "cache_file_name", "cache_file_names"),
    # These say how Dataset.map reports or caches its work. They cannot change a result.
    *("desc", "keep_in_memory", "load_from_cache_file", "writer_batch_size"),
)


def pack_dataset(
    dataset: AnyDataset,
    seq_length: int,
    strategy: StrategyName = "bfd",
    map_kwargs: Mapping[str, Any] | None = None,
    *,
    truncation_mode: TruncationMode = "keep_start",
    overlong: Overlong = "cut",
    untrainable: Policy = "keep",
    segment_multiple: int | None = None,
    write_seq_lengths: bool = False,
    extra_columns: Iterable[str] = (),
) -> AnyDataset:
    """Pack a data set into rows of at most `seq_length` tokens. It replaces ``trl.pack_dataset``.

    Args:
        dataset: A ``Dataset``, an ``IterableDataset``, or a dict of either. Every column holds one value for
            each token.
        seq_length: The most tokens in a row: the contract's ``max_length``.
        strategy: As in `plan_packing`.
        map_kwargs: ``batch_size`` is the window: by default a whole ``Dataset``, or 1,000 documents of a
            stream. ``num_proc`` is the number of threads. ``remove_columns`` are left out.
            ``cache_file_name`` (for a dict, ``cache_file_names``) writes the rows to that file and maps it,
            instead of holding them in memory.
        truncation_mode: As in `plan_packing`.
        overlong: As in `plan_packing`. A stream is refused when it reaches a window with a long document.
        untrainable: What to do with a document that has no target left: ``"keep"`` counts it, ``"drop"``
            leaves it out, and ``"error"`` refuses it.
        segment_multiple: As in `plan_packing`.
        write_seq_lengths: Write ``seq_lengths`` under ``"wrapped"`` too. The other strategies always do.
        extra_columns: Columns that your own loss reads. Any other that looks like a mask of targets, but is none
            that a collator applies, is refused. ``prefix_group`` is left out, since the rows are packed flat.

    Returns:
        A data set of the same kind and format, with a ``ledger`` attribute. A dict's ledger is the sum of its
        splits'. A stream's counts the latest pass over it in this process, so far.

    Warns:
        BatchSpecWarning: Once, if tokens are cut, long documents are dropped, or untrainable documents are kept.
    """
    datasets = require("datasets", "datasets")
    settings = dict(map_kwargs or {})
    for key in settings:
        check_choice("a key of map_kwargs", key, _MAP_OPTIONS, "PACK-11")
    window = settings.get("batch_size")
    # Dataset.map's ways to say "everything".
    if window is not None and as_integer(window) is not None and window <= 0:
        window = None
    threads = settings.get("num_proc")
    packer = Packer(
        PackingOptions(seq_length, strategy, truncation_mode, window, segment_multiple, overlong=overlong),
        write_seq_lengths,
        untrainable,
        threads=check_integer("num_proc", threads, "PACK-11") if threads else None,
    )
    warn, used = _WarnOnce(packer.options), (*SFT_COLUMNS, *read_extra_columns(extra_columns))
    several = isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict)
    files = settings.get("cache_file_names") or {}
    if "cache_file_name" in settings and several:
        raise OptionError("one cache_file_name cannot hold several splits. Pass cache_file_names.", "PACK-11")

    def prepare(split: "Dataset | IterableDataset") -> "Dataset | IterableDataset":
        if not isinstance(split, datasets.Dataset | datasets.IterableDataset):
            raise InputError(
                f"pack_dataset takes a Dataset, an IterableDataset or a dict of them, not {type(split).__name__}. "
                "For other data, use plan_packing and gather."
            )
        if isinstance(split, datasets.Dataset) and not is_in_arrow(split):
            split = _transformed(split)
        if settings.get("remove_columns"):
            split = split.remove_columns(settings["remove_columns"])
        if isinstance(split, datasets.Dataset):
            refuse_masks_in_table(split.data.table.select(visible_columns(split)), used, row_indices(split))
        return split

    def pack(split: "Dataset | IterableDataset", file: str | None) -> "Dataset | IterableDataset":
        if isinstance(split, datasets.Dataset):
            return _pack_table(split, packer, file)
        if "batch_size" in settings:
            return _pack_stream(split, packer, warn, used)
        return _pack_stream(
            split, replace(packer, options=replace(packer.options, window=WINDOW)), warn, used
        )

    if several:
        splits: Iterable[tuple[str, Dataset | IterableDataset]] = (
            (name, prepare(split)) for name, split in dataset.items()
        )
        if overlong == "error":
            splits = _checked_splits(dict(splits), packer.options)
        packed = type(dataset)({name: pack(split, files.get(name)) for name, split in splits})
        if isinstance(dataset, datasets.DatasetDict):
            packed.ledger = sum((split.ledger for split in packed.values()), Ledger())
    else:
        packed = pack(prepare(dataset), settings.get("cache_file_name"))
    warn(getattr(packed, "ledger", Ledger()))
    return packed


class _WarnOnce:
    def __init__(self, options: PackingOptions) -> None:
        self.options, self.done = options, False

    def __call__(self, ledger: Ledger) -> None:
        news = packing_notices(ledger, self.options)
        if news and not self.done:
            self.done = True
            warnings.warn(
                " ".join([*news, "The result's .ledger has the counts."]), BatchSpecWarning, stacklevel=3
            )


def _transformed(dataset: "Dataset") -> "Dataset":
    """The examples that a transform gives. Left on the packed rows, it would run on several documents at once."""
    datasets = require("datasets", "datasets")
    examples = [
        {key: as_python(value) for key, value in dataset[index].items()} for index in range(len(dataset))
    ]
    return datasets.Dataset.from_list(examples) if examples else dataset.with_format(None)


def _dataset_columns(dataset: "Dataset") -> dict[str, ArrowColumn]:
    shown = visible_columns(dataset)
    table, indices = dataset.data.table.select(shown), row_indices(dataset)
    if indices is None:
        return read_columns(table)
    try:
        return {name: column.take(indices) for name, column in read_columns(table).items()}
    except InputError:  # The fault may be in a row that was filtered out.
        return read_columns(dataset.with_format("arrow")[:].select(shown))


def _checked_splits(
    splits: Mapping[str, "Dataset | IterableDataset"], options: PackingOptions
) -> Iterable[tuple[str, "Dataset | IterableDataset"]]:
    """PACK-18: refuse any split before the cache file of another is written."""
    datasets = require("datasets", "datasets")
    for name, split in splits.items():
        if isinstance(split, datasets.Dataset):
            refuse_overlong([lengths_of(_dataset_columns(split))], options, where=f"the split {name!r}")
    return splits.items()


def _pack_table(dataset: "Dataset", packer: Packer, file: str | None) -> "Dataset":
    datasets = require("datasets", "datasets")
    columns = _dataset_columns(dataset)
    plan = packer.plan(columns)
    if file is None:
        table = datasets.table.InMemoryTable(packer.gather(plan, columns))
    else:
        _write_cache(Path(file), (packer.gather(part, columns) for part in divide(plan, _CACHE_CHUNK_TOKENS)))
        table = datasets.table.MemoryMappedTable.from_file(file)
    info = dataset.info.copy()
    info.features = None
    # Without a fingerprint, Dataset hashes the whole table.
    identity = repr(
        (dataset._fingerprint, visible_columns(dataset), CONTRACT_VERSION, replace(packer, threads=None))
    )
    packed = datasets.Dataset(
        table, info=info, split=dataset.split, fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16]
    )
    style = dataset.format
    shown = dataset._format_columns and [
        name.replace("example_weight", "seq_weights")
        for name in dataset._format_columns
        if name != "prefix_group"
    ]
    if shown is not None and packer.write_seq_lengths:
        shown = [*shown, "seq_lengths"]
    packed.set_format(
        style["type"],
        shown,
        style["output_all_columns"],
        **style["format_kwargs"],
    )
    packed.ledger = plan.ledger
    return packed


def _write_cache(path: Path, tables: Iterable[pa.Table]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft, writer = os.path.join(folder, "rows.arrow"), None
        with pa.OSFile(draft, "wb") as sink:
            for table in tables:
                writer = writer or pa.ipc.new_stream(sink, table.schema)
                writer.write_table(table)
            if writer:
                writer.close()
        os.replace(draft, path)


class _WindowPacker:
    """Packs each window of a stream, and keeps the ledger of the current pass."""

    def __init__(self, packer: Packer, warn: Callable[[Ledger], None], used: Collection[str]) -> None:
        self.packer, self.warn, self.used, self.ledger = packer, warn, used, Ledger()

    def __call__(self, window: pa.Table | Mapping[str, Any], indices: list[int]) -> Any:
        columns = read_columns(window)
        first = indices[0] if indices else 0
        refuse_overlong([lengths_of(columns)], self.packer.options, first, "its window of the stream")
        plan = self.packer.plan(columns, first)
        self.ledger = self.ledger + plan.ledger if first else plan.ledger
        self.warn(self.ledger)
        rows = self.packer.gather(plan, columns)
        refuse_masks_in_table(rows, self.used)
        return rows if isinstance(window, pa.Table) else rows.to_pydict()

    def __deepcopy__(self, memo: object) -> "_WindowPacker":
        return self  # A derived stream copies its steps, and must count into the same ledger.


def _pack_stream(
    dataset: "IterableDataset", packer: Packer, warn: Callable[[Ledger], None], used: Collection[str]
) -> "IterableDataset":
    from batchspec.fast.datasets.stream import PackedStream

    datasets = require("datasets", "datasets")
    if "seq_lengths" in (dataset.column_names or ()):
        raise faults.already_packed()
    features = None
    if dataset.features is not None:
        empty = read_columns(dataset.features.arrow_schema.empty_table())
        features = datasets.Features.from_arrow_schema(packer.gather(packer.plan(empty), empty).schema)
    windows = _WindowPacker(packer, warn, used)
    packed = dataset.with_format("arrow" if gives_arrow(dataset) else None).map(
        windows, batched=True, batch_size=packer.options.window, with_indices=True, features=features
    )
    packed = packed.with_format(dataset._formatting.format_type if dataset._formatting else None)
    packed.__class__, packed.windows = PackedStream, windows
    return packed
