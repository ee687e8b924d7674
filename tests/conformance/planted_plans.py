"""Planted faults in plans: long documents, micro-batches and prefixes. Importing this adds them to `FAULTS`."""

import re

from batchspec.conformance.adapters import reference as right
from tests.conformance.planted import FAULTS, edited, ignoring, plant

__all__ = ["FAULTS"]


def one_sequence_each(correct, data, options):
    return {"rows": [[piece] for row in correct()["rows"] for piece in row]}


def counts_every_prompt(correct, data, options):
    rows = correct()["rows"]
    return {"rows": rows, "tokens": [sum(length for _, _, length in row) for row in rows]}


def in_the_plans_order(correct, data, options):
    return {"results": [result for results in data["results"] for result in results]}


for rule, name, wrong in [
    ("MICRO-1", "serves two sequences at most", edited("rows", lambda row: row[:2])),
    ("MICRO-2", "a micro-batch of one token more", lambda c, d, o: c(max_tokens=o.max_tokens + 1)),
    ("MICRO-3", "plans for one rank", ignoring(world_size=1)),
    ("MICRO-4", "scatters groups", ignoring(groups=None, prompt_lengths=None)),
    ("MICRO-5", "counts every prompt", counts_every_prompt),
    ("MICRO-6", "a micro-batch for each sequence", one_sequence_each),
]:
    plant(rule, name, "plan_micro_batches", wrong)
plant(
    "MICRO-7",
    "leaves results in the plan's order",
    "restore_order",
    in_the_plans_order,
    plan_micro_batches=right.plan_micro_batches,
)


def without_positions(correct, data, options):
    return right.plan_prefixes(data | {"positions": [[0] * len(ids) for ids in data["ids"]]})


def whole_sequences(correct, data, options):
    return correct() | {
        "pieces": [[sequence, 0, start + length] for sequence, start, length in correct()["pieces"]]
    }


plant("SHARE-1", "shares tokens at other positions", "plan_prefixes", without_positions)
plant("SHARE-2", "computes the prefix in every piece", "plan_prefixes", whole_sequences)
plant(
    "SHARE-3",
    "takes the nodes before a piece for its path",
    "plan_prefixes",
    edited("nodes", lambda path: list(range(len(path)))),
)


def knows_no_prefix(correct, data, options):
    return right.plan_micro_batches(
        [len(example["input_ids"]) for example in data], max_tokens=options.max_tokens
    )


plant("SHARE-4", "trusts the group", "find_trees", lambda c, d, o: c() | {"shared": [0] + [3] * (len(d) - 1)})
plant("SHARE-5", "never divides a tree", "tree_steps", lambda c, d, o: c(max_length=99))
plant(
    "SHARE-6",
    "loses duplicates",
    "tree_steps",
    lambda c, d, o: c([e for at, e in enumerate(d) if e not in d[:at]]),
)
plant(
    "SHARE-7",
    "a branch follows its copy's twin",
    "tree_batch",
    edited("run_parents", lambda at: at + (at >= 0)),
)
plant(
    "SHARE-8",
    "counts a target once",
    "tree_batch",
    edited("loss_weights", lambda row: [min(w, 1) for w in row]),
)
plant("MICRO-8", "counts every prefix", "plan_tree_micro_batches", knows_no_prefix)


def drops_full_documents(correct, data, options):
    if options.get("overlong") != "drop":
        return correct()
    return correct([ids for ids in data if len(ids) < options.max_length])


def drops_when_told_to_refuse(correct, data, options):
    return correct(overlong="drop") if options.get("overlong") == "error" else correct()


plant("PACK-18", "cuts what it should drop", "pack", ignoring(overlong="cut"))
plant("PACK-18", "drops documents that just fit", "pack", drops_full_documents)
plant("PACK-18", "drops what it should refuse", "pack", drops_when_told_to_refuse)


def finds_answers_by_their_text(correct, data, options):
    [example] = correct()["examples"]
    answers = [example["text"][start:end] for start, end in example["targets"]]
    targets = [
        [example["text"].index(answer), example["text"].index(answer) + len(answer)] for answer in answers
    ]
    return correct() | {"examples": [example | {"targets": targets}]}


def tokenizes_the_rendering(correct, data, options):
    examples = [own | {"turn_tokens": re.findall("<[uae]>", own["text"])} for own in correct()["examples"]]
    return correct() | {"examples": examples}


def cuts_by_tokens(correct, data, options):
    [example] = correct(max_length=None)["examples"]
    return correct() | {"examples": [example | {"text": example["text"][: options.max_length]}]}


plant("CHAT-1", "finds an answer where the prompt has its text", "render_chat", finds_answers_by_their_text)
plant(
    "CHAT-2",
    "loses a message in silence",
    "render_chat",
    lambda correct, data, options: correct([own for own in data if own["role"] in options.template]),
)
plant("CHAT-4", "lets an answer forge a turn", "render_chat", tokenizes_the_rendering)
plant(
    "CHAT-5",
    "loses earlier reasoning",
    "render_chat",
    lambda correct, data, options: correct(whole_chats=True),
)
plant("CHAT-3", "cuts a chat in the middle of a turn", "render_chat", cuts_by_tokens)
