"""Telling which split a file belongs to, from the names that the Hub and ``datasets`` give them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from batchspec.spec import InputError

ALL = "all"
OPTION = "--split (split, in Python)"
_TRAIN = "train"
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), _TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}")


Splits = dict[str, str | None]
"""Each file's split, by its path. None stands for a file whose name says nothing. Such files are training data."""


class InputFiles(NamedTuple):
    """The data files of one input, and the folder from which their names count."""

    root: str
    paths: list[str]


@lru_cache(maxsize=1024)
def _keyword(name: str) -> str | None:
    return next(
        (_KEYWORDS[word] for word in re.split(r"[-._ =0-9/\\]+", name.lower()) if word in _KEYWORDS), None
    )


def _by_saved_dict(root: str, path: str) -> str | None:
    """A saved ``DatasetDict`` has a folder for each split."""
    if not path.endswith(".arrow"):
        return None
    above, name = os.path.split(os.path.dirname(path))
    return name if os.path.exists(os.path.join(above, "dataset_dict.json")) else None


def _by_shard_name(root: str, path: str) -> str | None:
    """The Hub names a shard ``data/{split}-00000-of-00003``."""
    match = _SHARD.match(os.path.basename(path))
    if match is None or match[1] == "data":
        return None
    return match[1] if os.path.basename(os.path.abspath(os.path.dirname(path))) == "data" else None


def _by_folder(root: str, path: str) -> str | None:
    """The nearest folder below the root that has a split's name in its own."""
    folders = os.path.dirname(path)[len(root) :].split(os.sep)
    return next(filter(None, map(_keyword, reversed(folders))), None)


def _by_file(root: str, path: str) -> str | None:
    return _keyword(os.path.basename(path))


def _splits_of(root: str, paths: Sequence[str]) -> Splits:
    """By the first convention that parts the files, or else by the first that names any."""
    first_named: Splits = dict.fromkeys(paths)
    for convention in (_by_saved_dict, _by_shard_name, _by_folder, _by_file):
        splits = {path: convention(root, path) for path in paths}
        if len({split or _TRAIN for split in splits.values()}) > 1:
            return splits
        if not any(first_named.values()):
            first_named = splits
    return first_named


def splits_of_inputs(inputs: Mapping[str, InputFiles]) -> dict[str, Splits]:
    """A shell turns ``data/*`` into several inputs. So beside others, an input's own folder can tell its split."""
    roots = {entry: os.path.join(os.path.abspath(files.root), "") for entry, files in inputs.items()}
    folders, found = set(roots.values()), {}
    for entry, files in inputs.items():
        found[entry] = _splits_of(*files)
        holds_all = all(folder.startswith(roots[entry]) for folder in folders)
        if not holds_all and not any(found[entry].values()):
            found[entry] = dict.fromkeys(files.paths, _keyword_of_folder(files.root))
    return found


def _keyword_of_folder(folder: str) -> str | None:
    return _keyword(os.path.basename(os.path.abspath(folder)))


def describe_splits(splits: Iterable[tuple[str, str | None]]) -> list[str]:
    """Each split, with its first file."""
    firsts: dict[str, str] = {}
    for path, split in splits:
        firsts.setdefault(split or _TRAIN, path)
    return [f"{split} ({path})" for split, path in firsts.items()]


def choose_split(inputs: Mapping[str, InputFiles], wanted: str | None) -> dict[str, list[str]]:
    """The files of each input that are to be read. Several splits are refused, unless one is `wanted`."""
    if wanted is not None and wanted != ALL:
        splits = splits_of_inputs(inputs)
        return {entry: _in_split(files.root, splits[entry], wanted) for entry, files in inputs.items()}
    if wanted is None:
        together: Splits = {}
        for entry, its_splits in splits_of_inputs(inputs).items():
            _require_one_split(f"{entry} holds", its_splits)
            # Between inputs, only held-out data matters: train_sft may well be named beside train.
            together |= {path: _keyword(split or _TRAIN) for path, split in its_splits.items()}
        _require_one_split("the inputs hold", together)
    return {entry: files.paths for entry, files in inputs.items()}


def _require_one_split(subject: str, splits: Splits) -> None:
    if len(described := describe_splits(splits.items())) > 1:
        raise InputError(
            f"{subject} several splits, which must not be mixed: {', '.join(described)}. "
            f"Pick one with {OPTION}, or pass {ALL} to read them all."
        )


def _in_split(root: str, splits: Splits, wanted: str) -> list[str]:
    usual = _KEYWORDS.get(wanted.lower(), wanted)
    present = set(splits.values())
    if present == {None}:
        return list(splits) if usual in (_TRAIN, _keyword_of_folder(root)) else []
    name: str | None = wanted if wanted in present else usual
    if name == _TRAIN and _TRAIN not in present:
        name = None
    return [path for path, split in splits.items() if split == name]
