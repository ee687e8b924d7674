"""The page of architectures."""

import re
from collections import Counter, defaultdict

import transformers

from tests.architectures.examining import BY_SEGMENT, OWN_ATTENTION, REFUSED, SHARES, TOLERANCE

INTRODUCTION = """# Architectures

<!-- Written by `nox -s architectures`. -->

This page has a tiny random model of each causal architecture in transformers {version}, on a CPU in float32. For your
own model, run [`batchspec check-model`](guides/attention.md#the-model-check): batchspec decides by that check, and
never by this list.

Each model that batchspec accepts is compared with the stock model: with each document alone for packing, and with the
padded batch for sharing. Logits and gradients must agree to a relative error of {tolerance:g}, in float64 where
float32 rounds too much. The batches hold only text.

| Of the {built} that were built | Number |
| --- | --- |
| Pack [by segment](guides/attention.md) | {by_segment} |
| Pack with their own attention, which is slower on long rows | {own} |
| Are refused for packing | {refused} |
| [Share prefixes](guides/sharing.md) | {share} |
| Are accepted and wrong | {wrong} |
"""


def write_page(examinations):
    built = [each for each in examinations if each.packing is not None]
    packing = Counter(each.packing.verdict for each in built)
    lines = [
        INTRODUCTION.format(
            version=transformers.__version__,
            tolerance=TOLERANCE,
            built=len(built),
            by_segment=packing[BY_SEGMENT],
            own=packing[OWN_ATTENTION],
            refused=packing[REFUSED],
            share=sum(each.sharing.verdict == SHARES for each in built),
            wrong=sum(each.is_wrong() for each in built),
        )
    ]
    served = [each for each in built if (each.packing.verdict, each.sharing.verdict) == (BY_SEGMENT, SHARES)]
    lines += ["## Models that pack by segment and share\n", names(each.name for each in served)]

    lines += ["\n## The other models\n", "| Models | Packs | Shares | Why |", "| --- | --- | --- | --- |"]
    by_result = defaultdict(list)
    for each in built:
        if each not in served:
            reason = plain(each.packing.reason or each.sharing.reason)
            by_result[each.packing.verdict, each.sharing.verdict, reason].append(each.name)
    lines += [f"| {names(group)} | {' | '.join(result)} |" for result, group in sorted(by_result.items())]

    unbuilt = names(each.name for each in examinations if each.packing is None)
    lines += [
        "\n## Models that were not tried\n",
        f"No tiny model of these ran on text, even without batchspec: {unbuilt}.",
    ]
    return "\n".join(lines) + "\n"


def names(group):
    return ", ".join(f"`{name}`" for name in group)


def plain(reason):
    """A reason as a sentence, without the path of a layer or the words of an exception."""
    reason = re.sub(r"(and no mask) \(.*?\)(?=\. With its own|$)", r"\1", reason, flags=re.DOTALL)
    reason = re.sub(r"through \S+ \((\w+)\)", r"through \1", reason)
    return f"{reason[0].upper()}{reason[1:]}."
