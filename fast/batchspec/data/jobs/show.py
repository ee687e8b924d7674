"""Examples and packed rows as a model will see them. A collator makes them, so they are what it trains on."""

import warnings
from collections.abc import Iterator
from itertools import groupby
from os.path import commonprefix
from typing import Literal, NamedTuple, cast

import numpy as np

from batchspec.fast import PreferenceCollator, SFTCollator, TokenStore
from batchspec.fast.planning.packing import plan_rows
from batchspec.spec import BatchSpecWarning, Piece
from batchspec.spec.columns import IGNORE
from batchspec.spec.options.packing import PackingOptions, TruncationMode

Fate = Literal["context", "target", "cut", "dropped"]


class Run(NamedTuple):
    """Adjacent tokens with one role."""

    role: Fate
    ids: list[int]


class Segment(NamedTuple):
    """Tokens that attend to each other, and those that were cut off them. Or a stretch of a tree.

    Attributes:
        depth: How many times it has branched off the tree's trunk.
    """

    title: str
    runs: list[Run]
    depth: int = 0


class View(NamedTuple):
    """One example, or one packed row."""

    title: str
    segments: list[Segment]


def _runs(ids: list[int], is_target: list[bool]) -> list[Run]:
    grouped = groupby(zip(ids, is_target), key=lambda token: token[1])
    return [
        Run("target" if target else "context", [token for token, _ in tokens]) for target, tokens in grouped
    ]


def _with_cuts(runs: list[Run], before: list[int], after: list[int]) -> list[Run]:
    return [run for run in (Run("cut", before), *runs, Run("cut", after)) if run.ids]


def _segment(store: TokenStore, piece: Piece, title: str, is_cut: bool) -> Segment:
    with warnings.catch_warnings(action="ignore", category=BatchSpecWarning):
        batch = SFTCollator(0, return_tensors="np").gather_rows(store, [[piece]])
    is_target = batch["labels"][0] != IGNORE
    is_target[0] = False  # Nothing predicts it.
    runs, ids = _runs(batch["input_ids"][0].tolist(), is_target.tolist()), store[piece.document]["input_ids"]
    if is_cut:
        runs = _with_cuts(runs, ids[: piece.start], ids[piece.start + piece.length :])
    return Segment(title, runs)


def view_examples(store: TokenStore, numbers: range, packing: PackingOptions | None) -> Iterator[View]:
    """Each example in a row of its own."""
    columns = store.present_columns()
    for number in numbers:
        if "input_ids" not in columns:
            yield _view_sides(store, number, packing)
        elif "seq_lengths" in columns:
            yield _view_packed_already(store, number)
        else:
            yield _view_document(store, number, packing)


def view_chats(store: TokenStore, numbers: range, packing: PackingOptions | None) -> Iterator[View]:
    """Each chat's documents as a tree, in which the tokens that they begin with stand once."""
    for number, documents in list(enumerate(_documents_by_chat(store)))[numbers.start : numbers.stop]:
        title, views = f"Example {number + 1}", [_view_document(store, own, packing) for own in documents]
        if len(views) == 1:
            yield View(title, views[0].segments)
            continue
        title += f", as {len(views):,} documents of {int(store.lengths[documents].sum()):,} tokens"
        if any(len(view.segments) > 1 for view in views):  # Pieces share nothing.
            pieces = [(place, own) for place, view in enumerate(views, 1) for own in view.segments]
            yield View(
                title, [own._replace(title=f"Document {place}. {own.title}".strip()) for place, own in pieces]
            )
            continue
        paths = {
            place: [(token, run.role) for run in view.segments[0].runs for token in run.ids]
            for place, view in enumerate(views, 1)
        }
        yield View(f"{title}, and as a tree", list(_branches(paths, 0, 0)))


def _documents_by_chat(store: TokenStore) -> list[list[int]]:
    groups = store.read_column("prefix_group")
    return [list(documents) for _, documents in groupby(range(len(store)), groups.__getitem__)]


def _branches(paths: dict[int, list[tuple[int, Fate]]], start: int, depth: int) -> Iterator[Segment]:
    """Documents from the token `start` on. The last is the trunk, and each other stands where it leaves that."""

    def nodes(path: list[tuple[int, Fate]]) -> list[tuple[int, bool]]:
        return [(token, role in ("cut", "dropped")) for token, role in path]

    *others, last = paths
    trunk, leaving = list(paths[last]), dict[int, dict[int, list[tuple[int, Fate]]]]()
    for place in others:
        shared = len(commonprefix([nodes(paths[place]), nodes(trunk)]))  # noqa: RUF071
        leaving.setdefault(shared, {})[place] = paths[place]
        for at in range(start, shared):
            if paths[place][at][1] == "target":
                trunk[at] = paths[place][at]
    title = f"Document {last} branches off" if depth else ""
    for end in [*sorted(leaving), None]:
        grouped = groupby(trunk[start:end], key=lambda token: token[1])
        yield Segment(title, [Run(role, [token for token, _ in tokens]) for role, tokens in grouped], depth)
        if end is not None:
            yield from _branches(leaving[end], end, depth + 1)
            start, title = end, f"Document {last} goes on"


def _view_document(store: TokenStore, number: int, packing: PackingOptions | None) -> View:
    ids = store[number]["input_ids"]
    pieces = [Piece(number, 0, len(ids))] if ids else []
    if packing is not None:
        alone = np.zeros(number + 1, np.int64)  # So that an error names this document.
        alone[number] = len(ids)
        pieces = [piece for row in plan_rows(alone, packing) for piece in row]
    segments = [
        _segment(store, piece, f"Piece {place}" if len(pieces) > 1 else "", is_cut=len(pieces) == 1)
        for place, piece in enumerate(sorted(pieces), 1)
    ]
    return View(f"Example {number + 1}", segments or [Segment("", [Run("dropped", ids)])])


def _view_packed_already(store: TokenStore, number: int) -> View:
    with warnings.catch_warnings(action="ignore", category=BatchSpecWarning):
        batch = SFTCollator(0, padding_free=True, return_tensors="np").gather(store, [number])
    inner = batch["cu_seq_lens_q"][1:-1]
    parts = zip(np.split(batch["input_ids"][0], inner), np.split(batch["labels"][0] != IGNORE, inner))
    segments = [
        Segment(f"Segment {place}", _runs(ids.tolist(), targets.tolist()))
        for place, (ids, targets) in enumerate(parts, 1)
    ]
    return View(f"Row {number + 1}", segments)


def _view_sides(store: TokenStore, number: int, packing: PackingOptions | None) -> View:
    example = store[number]
    mode = cast(TruncationMode, "keep_start" if packing is None else packing.truncation_mode)
    collator = PreferenceCollator(
        0,
        max_length=None if packing is None else packing.max_length,
        truncation_mode=mode,
        return_tensors="np",
    )
    with warnings.catch_warnings(action="ignore", category=BatchSpecWarning):
        batch = collator.gather(store, [number])
    sides = {"Chosen": "chosen_ids", "Rejected": "rejected_ids"}
    if "chosen_ids" not in example:
        sides = {"Desirable" if example["label"] else "Undesirable": "completion_ids"}
    segments = []
    for row, (title, column) in enumerate(sides.items()):
        ids, kept = example["prompt_ids"] + example[column], int(batch["attention_mask"][row].sum())
        is_target = [
            bool(target) and place > 0 for place, target in enumerate(batch["completion_mask"][row, :kept])
        ]
        start = len(ids) - kept if mode == "keep_end" else 0
        runs = _runs(batch["input_ids"][row, :kept].tolist(), is_target)
        segments.append(Segment(title, _with_cuts(runs, ids[:start], ids[start + kept :])))
    return View(f"Example {number + 1}", segments)


def view_rows(store: TokenStore, numbers: range, packing: PackingOptions, has_trees: bool) -> Iterator[View]:
    """Rows of these examples, packed flat. With `has_trees`, the examples are chats of several documents."""
    plan, titles = plan_rows(store.lengths, packing), [f"Example {own + 1}" for own in range(len(store))]
    for number, documents in enumerate(_documents_by_chat(store) if has_trees else (), 1):
        for place, document in enumerate(documents, 1):
            titles[document] = f"Example {number}, document {place}"
    for number in numbers[: max(0, len(plan) - numbers.start)]:
        segments = [
            _segment(store, piece, titles[piece.document], packing.truncates) for piece in plan[number]
        ]
        padding = packing.max_length - sum(piece.length for piece in plan[number])
        yield View(f"Row {number + 1}, with room for {padding:,} more", segments)
