"""Planted faults in mixtures of sources. Importing this adds them to `FAULTS`."""

from itertools import accumulate

from batchspec.conformance.adapters import reference as right
from tests.conformance.planted import FAULTS, edited, ignoring, plant

__all__ = ["FAULTS"]


def numbers_each_source_from_zero(correct, data, options):
    firsts = list(accumulate(map(len, data.values()), initial=0))

    def renumbered(document, start, length):
        return [document - max(first for first in firsts if first <= document), start, length]

    return edited("steps", lambda step: [[renumbered(*piece) for piece in row] for row in step])(
        correct, data, options
    )


def gives_unnamed_sources_a_weight(correct, data, options):
    return correct(weights=dict.fromkeys(data, 1) | options.weights)


def begins_stages_late(correct, data, options):
    if isinstance(options.weights, dict):
        return correct()
    later = [[first_step + 1, weights] for first_step, weights in options.weights[1:]]
    return correct(weights=[options.weights[0], *later], steps=options.steps + 1)


def begins_anew_at_each_step(correct, data, options):
    return {"steps": [correct(seed=step)["steps"][step] for step in range(options.steps)]}


def replays_the_first_pass(correct, data, options):
    """With one full row for each document."""
    if any(length != options.max_length for length in data["web"]):
        return correct()
    first, served = sum(map(len, data.values())) - len(data["web"]), 0
    steps = correct()["steps"]
    for step in steps:
        for row in step:
            if row[0][0] >= first:
                row[0][0] = first + served % len(data["web"])
                served += 1
    return {"steps": steps}


def mixes_by_rows(correct, data, options):
    """Every document is planned as a full row."""
    lengths = [length for source in data.values() for length in source]
    steps = correct({name: [options.max_length] * len(source) for name, source in data.items()})["steps"]
    return {
        "steps": [
            [[[document, 0, min(lengths[document], length)] for document, _, length in row] for row in step]
            for step in steps
        ]
    }


def begins_anew_at_each_length(correct, data, options):
    steps, size = [], {"max_length": options.max_length, "rows_per_step": options.rows_per_step}
    for first_step, weights, *settings in options.weights:
        size |= dict(*settings)
        steps[first_step:] = correct(weights=weights, steps=options.steps - first_step, **size)["steps"]
    return {"steps": steps}


def sorts_all_rows(correct, data, options):
    rows = [row for step in correct()["steps"] for row in step]
    if options.balanced:
        rows.sort(key=len)
    size = options.rows_per_step
    return {"steps": [rows[first : first + size] for first in range(0, len(rows), size)]}


def counts_padding(correct, data, options):
    result = correct()
    for usage in result["usage"].values():
        usage["tokens"] += -usage["tokens"] % options.max_length
    return result


for rule, name, wrong in [
    ("MIX-1", "numbers each source's documents from 0", numbers_each_source_from_zero),
    ("MIX-2", "gives a source that is left out a weight", gives_unnamed_sources_a_weight),
    ("MIX-3", "begins each stage a step late", begins_stages_late),
    ("MIX-4", "draws each step's rows anew", begins_anew_at_each_step),
    ("MIX-4", "replays the first pass", replays_the_first_pass),
    ("MIX-5", "seeds each rank's mixture by itself", lambda c, d, o: c(seed=o.get("rank", 0))),
    ("MIX-6", "mixes by rows", mixes_by_rows),
    ("MIX-7", "ignores max_passes", ignoring(max_passes=None)),
    ("MIX-12", "begins a new pass at a new length", begins_anew_at_each_length),
    ("MIX-13", "balances across steps", sorts_all_rows),
    ("MIX-9", "counts padding as tokens", counts_padding),
]:
    plant(rule, name, "mixed_steps", wrong)
plant(
    "MIX-8", "resumes a mixture at its start", "mixed_resume", ignoring(stop=0), mixed_steps=right.mixed_steps
)
plant("STEP-12", "ignores skip", "packed_steps", ignoring(skip=[]))
plant(
    "STEP-13",
    "takes any fingerprint",
    "resume",
    lambda c, d, o: c(seed=0),
    refuses_bad_input=True,
)
plant("COLL-23", "pads only to the longest row", "gather_rows", ignoring(max_segments=None))
plant("MIX-10", "fills buckets without the weights", "dd_mixed_steps", ignoring(weights=None))
plant(
    "MIX-11",
    "divides chats",
    "feed_mixture",
    lambda c, d, o: c(strategy="bfd_split"),
    refuses_bad_input=True,
)
