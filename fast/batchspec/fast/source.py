"""What a collator reads: examples as tables of addresses, whether they are Python objects or a store."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels import read as kernels
from batchspec.fast.layout import Batch, Layout, Recipe
from batchspec.fast.plan import offsets_of
from batchspec.spec import InputError, faults
from batchspec.spec.collation import is_sound, unsound
from batchspec.spec.options import as_integer, as_python

NOTHING = np.empty(0, np.int64)
_NO_RAGGED = NOTHING, NOTHING


class Lists(NamedTuple):
    """One list of numbers for each example. `kinds` has one entry if all are of one kind."""

    addresses: Ints
    lengths: Ints
    kinds: Ints


class Documents(NamedTuple):
    """The extent of examples that have ``input_ids``.

    Attributes:
        lengths: Their tokens, without the padding that they came with.
        skips: The padding before those tokens; empty if there is no ``attention_mask``.
        segments: Offsets, and each segment's end; both empty if there is no ``seq_lengths``.
        images: Offsets, and each span's start and end; both empty if there is no ``image_spans``.
        weights: The weight of each example, or of each segment if `weights_by_segment`; None if there are none.
    """

    lengths: Ints
    skips: Ints
    segments: tuple[Ints, Ints]
    images: tuple[Ints, Ints]
    weights: Array | None
    weights_by_segment: bool


class Renderer(Protocol):
    """Writes batches: see ``HostRenderer``."""

    def render(self, layout: Layout, recipe: Recipe) -> Batch: ...

    def deliver(self, batch: Batch, return_tensors: str) -> Batch: ...


class Source(ABC):
    """Examples, by column. What is read or checked once is remembered.

    The methods are for the collators. Their underscores keep them out of `TokenStore`'s public surface.
    """

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}
        self._device: Renderer | None = None

    @abstractmethod
    def _keys(self, used: Iterable[str]) -> Collection[str]:
        """The examples' keys. Those that are `used` must be on all of them."""

    @abstractmethod
    def _read_lists(self, name: str) -> Lists:
        """A column that is among the keys."""

    @abstractmethod
    def _python(self, name: str, example: int | None = None) -> Any:
        """One example's value as Python objects, or a list of every example's."""

    def _check_nulls(self, name: str, documents: Ints, starts: Ints, lengths: Ints) -> None:  # noqa: B027
        """Refuse pieces with a null that a kernel would not notice."""

    def _has_nulls(self, name: str) -> bool:
        return False

    def _lists(self, name: str, like: str | None = None) -> Lists:
        """A column. With `like`, it must have the lengths of that one."""
        lists: Lists | None = self._known.get((name, like))
        if lists is None:
            if like is None:
                lists = self._read_lists(name)
            else:
                lists, wanted = self._lists(name), self._lists(like).lengths
                if lists.lengths.data != wanted.data:
                    at = int(np.argmax(lists.lengths != wanted))
                    raise faults.unequal_lengths(at, (like, wanted[at]), (name, lists.lengths[at]), "COLL-14")
            self._known[name, like] = lists
        return lists

    def _documents(self, keys: Collection[str]) -> Documents:
        documents: Documents | None = self._known.get(Documents)
        if documents is None:
            lengths, skips = self._lists("input_ids").lengths, NOTHING
            if "attention_mask" in keys:
                lengths, skips = self._unpadded()
            segments = self._segments(lengths) if "seq_lengths" in keys else _NO_RAGGED
            weights = self._numbers("example_weight") if "example_weight" in keys else None
            if "seq_weights" in keys:
                weights = self._segment_weights(keys, segments[0])
            documents = Documents(
                lengths, skips, segments, self._images(keys, lengths), weights, "seq_weights" in keys
            )
            self._known[Documents] = documents
        return documents

    def _whole(self, name: str, like: str | None = None) -> Lists:
        lists = self._lists(name, like)
        if self._has_nulls(name):
            self._check_nulls(
                name, np.arange(len(lists.lengths)), np.zeros_like(lists.lengths), lists.lengths
            )
        return lists

    def _unpadded(self) -> tuple[Ints, Ints]:
        addresses, lengths, kinds = self._whole("attention_mask", "input_ids")
        skips, real = np.empty_like(lengths), np.empty_like(lengths)
        example = kernels.read_attention(addresses, kinds, lengths, np.empty(1024, np.int64), skips, real)
        if example >= 0:
            raise self._fault("attention_mask", example, 0, lengths[example]) or faults.mask_with_hole(
                example
            )
        return real, skips

    def _segments(self, lengths: Ints) -> tuple[Ints, Ints]:
        addresses, counts, kinds = self._whole("seq_lengths")
        offsets = offsets_of(counts)
        ends = np.empty(offsets[-1], np.int64)
        example = kernels.read_segments(addresses, kinds, offsets, lengths, ends)
        if example >= 0:
            raise faults.bad_segments(example, self._python("seq_lengths", example), lengths[example])
        return offsets, ends

    def _segment_weights(self, keys: Collection[str], offsets: Ints) -> Array:
        if "seq_lengths" not in keys or "example_weight" in keys:
            raise faults.bad_weights(0)
        addresses, counts, kinds = self._whole("seq_weights")
        for example in np.flatnonzero(counts != np.diff(offsets))[:1].tolist():
            raise faults.bad_weights(example)
        runs, weights = np.zeros((len(counts), 5), np.int64), np.empty(offsets[-1], np.float32)
        runs[:, kernels.TARGET], runs[:, kernels.LENGTH], runs[:, kernels.DOCUMENT] = (
            offsets[:-1],
            counts,
            np.arange(len(counts)),
        )
        if (example := kernels.read_runs(runs, 0, addresses, kinds, 0, kernels.ANY, 0.0, weights)) >= 0:
            raise faults.bad_weights(example)
        return weights

    def _images(self, keys: Collection[str], lengths: Ints) -> tuple[Ints, Ints]:
        if "image_spans" not in keys:
            return _NO_RAGGED
        if "images" not in self._known:
            spans = self._python("image_spans")
            edges = [_edges(at, own, lengths[at] if len(lengths) else 0) for at, own in enumerate(spans)]
            flat = np.array([edge for own in edges for edge in own], np.int64)
            self._known["images"] = offsets_of(np.array([len(own) for own in edges], np.int64)), flat
        images: tuple[Ints, Ints] = self._known["images"]
        return images

    def _numbers(self, name: str) -> Array:
        """A column with one number, or for ``label`` one truth value, for each example."""
        if ("numbers", name) not in self._known:
            values = self._python(name)
            for example, value in enumerate(values):
                if not isinstance(value, int | float) or (name == "label" and value not in (0, 1)):
                    raise faults.bad_number(example, name, value)
            with np.errstate(over="ignore"):
                self._known["numbers", name] = np.array(values, np.bool_ if name == "label" else np.float32)
        numbers: Array = self._known["numbers", name]
        return numbers

    def _fault(
        self, name: str, example: int, start: int, length: int, padding: float | None = None
    ) -> InputError | None:
        """The error for the first value of a piece that is not allowed."""
        for position, value in enumerate(self._python(name, example)[start : start + length], start):
            if not is_sound(name, value, padding):
                return unsound(example, name, position, value, padding)
        return None


def _edges(example: int, spans: Any, tokens: int) -> list[int]:
    pairs = [as_python(span) for span in spans] if isinstance(spans, Sequence) else [spans]
    if all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
        edges = [edge for pair in pairs for edge in pair]
        if None not in map(as_integer, edges):
            steps = np.diff([0, *edges, tokens])
            if steps.min() >= 0 and steps[1::2].all():
                return edges
    raise faults.bad_spans(example, spans, tokens)
