"""The description of a batch that a collator hands to whatever holds the tokens."""

from math import lcm
from typing import NamedTuple

import numpy as np

from batchspec.fast.kernels import Array, Ints
from batchspec.fast.kernels import layout as kernels
from batchspec.spec import InputError
from batchspec.spec.columns import Values
from batchspec.spec.options.collation import CollatorOptions
from batchspec.spec.shapes import Batch


class Arrangement(NamedTuple):
    """Where every token goes. ``kernels.layout`` describes the runs and the verdicts."""

    runs: Ints
    verdicts: Ints
    shape: tuple[int, int]
    cu_seq_lens: Array
    longest: int


class Output(NamedTuple):
    """A per-token output that is read from the examples.

    Attributes:
        name: Its key in the batch.
        sources: The column that each part of an example reads; None for a part that is absent.
        padding: Its value on padding. A float makes the output float32.
        values: What the examples may hold in it.
    """

    name: str
    sources: tuple[str | None, ...]
    padding: int | float
    values: Values


class Recipe(NamedTuple):
    """What to write.

    Attributes:
        outputs: ``input_ids``, and then the extra columns.
        derived: The outputs that follow from the layout alone.
        labels: The column that labels come from, if the batch has any.
        masks: The columns whose zeros mask labels.
        mask_first: Whether each segment's first label is masked.
        shift: Whether to write ``shift_labels`` too, from one token further on.
        paired: Whether an example is untrainable when its two rows are equal.
        keep_end: Whether those rows are the ends of the uncut ones.
    """

    outputs: tuple[Output, ...]
    derived: tuple[str, ...]
    labels: str | None = None
    masks: tuple[str, ...] = ()
    mask_first: bool = False
    shift: bool = False
    paired: bool = False
    keep_end: bool = False


def lay_out(runs: Ints, verdicts: Ints, rows: int, flat: bool, options: CollatorOptions) -> Arrangement:
    """Place the runs that a cutting kernel gave."""
    multiple = options.pad_to_multiple_of or 1
    if options.segment_multiple is not None:
        runs, multiple = (
            kernels.pad_segments(runs, options.segment_multiple),
            lcm(multiple, options.segment_multiple),
        )
    if multiple == 1 and not verdicts.shape[1] and options.max_length != 1:  # COLL-22
        multiple = 2
    if options.max_segments is not None and options.max_length is not None:  # COLL-23
        multiple = options.max_length
    runs, width, cu_seq_lens, longest = kernels.place(runs, rows, flat, multiple)
    return Arrangement(runs, verdicts, (1 if flat else rows, width), cu_seq_lens, longest)


def boundaries(layout: Arrangement) -> Batch:
    """The keys of COLL-6 and COLL-7 that are not per-token."""
    if layout.shape[0] * layout.shape[1] >= 2**31:
        raise InputError(
            "the batch has 2^31 places or more, which cu_seq_lens cannot count. Use fewer rows.", "COLL-6"
        )
    return {
        "cu_seq_lens_q": layout.cu_seq_lens,
        "cu_seq_lens_k": layout.cu_seq_lens,
        "max_length_q": layout.longest,
        "max_length_k": layout.longest,
        "use_cache": False,
    }


def unpadded_boundaries(layout: Arrangement) -> Batch:
    """COLL-16."""
    runs, counts = layout.runs, np.zeros_like(layout.cu_seq_lens)
    np.add.at(
        counts,
        runs[:, kernels.SEGMENT] + 1,
        runs[:, kernels.LENGTH] * (runs[:, kernels.PART] != kernels.PADDING),
    )
    return {"cu_seq_lens_unpadded": np.cumsum(counts, dtype=np.int32)}


def fixed_boundaries(given: Batch, layout: Arrangement, options: CollatorOptions) -> Batch:
    """COLL-23: the same boundaries, followed by empty segments."""
    (rows, width), segments = layout.shape, len(layout.cu_seq_lens) - 1
    options.check_segments(segments, rows)
    spare = rows * ((options.max_segments or 0) + 1) - segments
    filled = {
        key: np.pad(value, (0, spare), "edge") for key, value in given.items() if key.startswith("cu_seq")
    }
    return (
        given
        | filled
        | {"cu_seq_lens_k": filled["cu_seq_lens_q"], "max_length_q": width, "max_length_k": width}
    )


def share_prompts(runs: Ints, verdicts: Ints) -> tuple[Ints, Ints]:
    """COLL-18: turn the runs of pairs with aligned prompts into one segment for each pair."""
    runs = runs[(runs[:, kernels.PART] > 0) | (runs[:, kernels.ROW] < verdicts.shape[1])]
    runs = runs[np.lexsort((runs[:, kernels.PART], runs[:, kernels.EXAMPLE]))]
    examples, prompts = runs[:, kernels.EXAMPLE], runs[:, kernels.PART] == 0
    verdicts[kernels.SHARED, examples[prompts]] = runs[prompts, kernels.LENGTH]
    verdicts[kernels.TOKENS_OUT] -= verdicts[kernels.SHARED]
    runs[prompts, kernels.ROW] = -1
    runs[:, kernels.POSITION] = verdicts[kernels.SHARED, examples]
    firsts = np.diff(examples, prepend=-1) > 0
    runs[:, kernels.FLAGS] = np.where(firsts, kernels.BEGINS, kernels.RESUMES) | kernels.COMPLETION * ~prompts
    return runs, verdicts
