"""What an audit can find beyond the faults of one batch, what a user may intend, and what follows from what."""

from collections.abc import Iterable

from batchspec.conformance.meaning import faults
from batchspec.conformance.meaning.faults import Kind
from batchspec.spec.options.checks import check_choice

# In the batches.
TOO_LONG = Kind("too long", "TRUNC-2", "rows are longer than max_length")
SHIFTED = Kind(
    "shifted",
    "COLL-2",
    "labels are shifted already",
    "a model that shifts them again learns to skip a token. If yours does not, audit them as shift_labels.",
)
MISALIGNED = Kind(
    "misaligned", "COLL-2", "labels are not the tokens at their places", "the loss lands on the wrong tokens."
)
SHIFTED_CROSSING = faults.CROSSING._replace(
    message="a shifted target is the next document's first token, or padding"
)
NO_TARGETS = Kind("no targets", "TRUNC-8", "batches have no target")
EMPTY_STEP = Kind(
    "no targets",
    "STEP-9",
    "a step has no target on any rank",
    "the optimizer steps with no gradient, or the loss divides by zero.",
)
OVERWRITTEN = Kind(
    "overwritten",
    "COLL-13",
    "a batch changes when the next one is made",
    "a trainer that fetches ahead trains on one batch twice, and on another never.",
)
UNDECODABLE = Kind("undecodable", "", "batches cannot be decoded", "unknown: they were not judged.")
RAISED = Kind(
    "raised", "", "the loader raised an exception", "training stops there. Later batches were not judged."
)
EMPTY = Kind(
    "empty", "", "there are no tokens to judge", "unknown. An iterator that was used up gives no batches."
)

# Across ranks and epochs.
UNEVEN = Kind(
    "uneven",
    "STEP-1",
    "the ranks have unequal numbers of batches",
    "the run hangs when the first rank has ended.",
)
OVERLAP = Kind(
    "overlap",
    "STEP-1",
    "several ranks serve the same examples",
    "some data is trained on twice in an epoch, and other data perhaps never.",
)
SAME_ORDER = Kind(
    "same order", "STEP-2", "an epoch repeats the order of another", "each epoch replays the same steps."
)
SAME_LEFTOVER = Kind(
    "lost", "STEP-5", "the same examples are left out of every epoch", "they are never trained on at all."
)

# Against the examples.
LOST = Kind("lost", "PACK-2", "examples are in no batch", "data vanishes, and nothing fails.")
REPEATED = Kind(
    "repeated", "PACK-2", "examples are served more than once", "some text counts double in each epoch."
)
WINDOWS = Kind(
    "repeated",
    "PACK-2",
    "pieces overlap, and the tokens that they share are targets in both",
    REPEATED.own_harm,
)
CUT = Kind(
    "cut",
    "TRUNC-1",
    "examples lose tokens that fit",
    "the model never sees part of the text, often the answer.",
)
CUT_WITHOUT_LIMIT = CUT._replace(message="examples are cut, and no max_length was given")
PIECES_LOST = Kind(
    "cut", "PACK-2", "examples that come in pieces lose some of them", "text vanishes, and nothing fails."
)
CUT_AT_LIMIT = Kind("cut", "TRUNC-1", "examples longer than max_length are cut", CUT.own_harm)
DROPPED_LONG = Kind("lost", "PACK-18", "examples longer than max_length are left out", LOST.own_harm)
DROPPED_UNTRAINABLE = Kind("lost", "", "examples that have no target are left out", "none.")
LAST_STEP = Kind("lost", "STEP-9", "less than a step's examples are left out", LOST.own_harm)
SPLIT = Kind(
    "split", "PACK-7", "examples are served in pieces", "a later piece is learnt without the text before it."
)
PARTED = Kind(
    "split",
    "MIX-11",
    "examples are served in pieces that part targets from their prompt",
    "the model learns answers to nothing.",
)
JOINED = Kind(
    "leak", "PACK-4", "documents see each other: examples are joined with no boundary", faults.LEAK.harm
)
FOREIGN = Kind(
    "foreign", "PACK-2", "batches hold text that is in no example", "the model learns text that nobody wrote."
)
ADDED = Kind(
    "added",
    "PACK-2",
    "documents have one or two tokens at an end that their examples lack, such as an end token",
    "the model is trained on another form of the text than it is given later.",
)
DOUBLED = Kind("foreign", "PACK-2", "the first or the last token of examples is doubled", ADDED.own_harm)
FALSE_END = Kind(
    "false end",
    "TRUNC-1",
    "a cut document ends in a target that the data never had",
    "the model learns to stop in the middle of a text.",
)
EXTRA_TARGETS = Kind(
    "targets", "COLL-2", "tokens that the examples mask are targets", "the model learns to write prompts."
)
LOST_TARGETS = Kind(
    "targets", "COLL-2", "targets of the examples are masked", "part of each answer is never learnt."
)
OTHER_TARGETS = Kind("targets", "COLL-2", "targets are not the examples' labels")
NO_END = Kind(
    "targets", "COLL-1", "the last token of examples is no target", "the model never learns to stop."
)
NEVER_A_TARGET = Kind(
    "targets",
    "COLL-1",
    "one token is masked wherever it stands among targets, as when the pad token also ends a turn",
    "the model never learns to write it, and so never learns to stop there.",
)
WEIGHTS = Kind(
    "weights",
    "COLL-19",
    "targets do not have the weights of their examples",
    "some targets count more than was meant, and others less.",
)
EXAMPLE_MEAN = Kind(
    "weights",
    "COLL-19",
    "weights are divided by each document's number of targets",
    "a long answer counts no more than a short one.",
)
TOKEN_MEAN = Kind(
    "weights",
    "COLL-19",
    "weights are not divided by each document's number of targets",
    "long answers dominate the loss.",
)
COLUMN = Kind(
    "column",
    "TRUNC-4",
    "a column does not have the examples' values",
    "tokens are trained with the values of others.",
)
COLUMN_LOST = Kind(
    "column",
    "COLL-11",
    "a column of the examples is not passed on",
    "the loss is computed without it, and nothing fails.",
)
SWAPPED = Kind(
    "pairs", "COLL-10", "chosen and rejected are swapped", "the model learns to prefer the rejected answer."
)
MISPAIRED = Kind(
    "pairs",
    "COLL-10",
    "the two sides of a pair are not those of one example",
    "the trainer compares the wrong rows, and reports a loss all the same.",
)
INTERLEAVED = Kind("pairs", "COLL-10", "chosen and rejected rows take turns", MISPAIRED.own_harm)

INTENTS: dict[str, tuple[Kind, ...]] = {
    "cut": (CUT_AT_LIMIT,),
    "drop_long": (DROPPED_LONG,),
    "split": (SPLIT, PARTED),
    "overlap": (SPLIT, PARTED, WINDOWS),
    "drop_last": (LAST_STEP,),
    "subset": (LAST_STEP, LOST, PIECES_LOST, DROPPED_LONG, SAME_LEFTOVER),
    "repeat": (REPEATED, WINDOWS, OVERLAP),
    "joined": (JOINED, faults.CROSSING, SHIFTED_CROSSING),
    "added_tokens": (ADDED,),
    "example_mean": (EXAMPLE_MEAN,),
    "interleaved": (INTERLEAVED,),
    "same_order": (SAME_ORDER, SAME_LEFTOVER),
}
"""What each word of ``intended`` makes harmless."""

_UNLESS_STATED = (CUT_AT_LIMIT, DROPPED_LONG, SPLIT, ADDED, EXAMPLE_MEAN)

CONSEQUENCES: dict[str, tuple[str, ...]] = {
    "overwritten": ("repeated", "lost", "overlap"),
    "shifted": ("targets", "misaligned", "crossing", "padding", "false end", "weights", "added"),
    "misaligned": ("targets", "crossing", "padding"),
    "leak": ("positions", "disagreement", "foreign", "added", "false end", "split", "cut"),
    "disagreement": ("positions", "crossing", "split", "targets"),
    "positions": ("split", "crossing"),
    "padding": ("added", "foreign", "false end"),
    "false end": ("cut",),
    "foreign": ("false end", "lost", "cut", "split", "added", "repeated", "pairs"),
    "pairs": ("column", "weights"),
    "overlap": ("repeated", "lost", "cut"),
    "split": ("no targets",),
    "cut": ("no targets",),
    "targets": ("targets", "no targets", "weights"),
}
"""By the names of kinds, with the deeper causes first: what each usually brings with it."""


class Intent:
    """What a user means their batches to do. With nothing stated, what most pipelines do is allowed."""

    def __init__(self, intended: Iterable[str] | str | None) -> None:
        self.stated = intended is not None
        given = [intended] if isinstance(intended, str) else intended or ()
        self.words = {check_choice("intended", word, INTENTS, None) for word in given}
        allowed = [kind for word in self.words for kind in INTENTS[word]] if self.stated else _UNLESS_STATED
        self._allowed = {DROPPED_UNTRAINABLE, *allowed}

    def allows(self, kind: Kind) -> bool:
        return kind in self._allowed


def word_for(kind: Kind) -> str:
    """The word of ``intended`` that allows a kind, if any does."""
    return next((word for word, allowed in INTENTS.items() if kind in allowed), "")
