"""What prefix trees and packed trees keep, however they are sorted, divided and laid out."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, pairwise, takewhile

from hypothesis import strategies as st

from batchspec.conformance.scenario import Scenario, all_of, cases
from batchspec.conformance.trial import Trial
from batchspec.conformance.verdicts import Broken, expect
from batchspec.spec.columns import IGNORE
from batchspec.spec.shapes import JsonObject

Path = tuple[int, ...]
Prefix = tuple[tuple[int, int], ...]


def _prefixes(trial: Trial) -> list[list[Prefix]]:
    """For each token, the ids and positions up to it."""
    sequences = [tuple(zip(*pair)) for pair in zip(trial.case.input["ids"], trial.case.input["positions"])]
    return [[sequence[: place + 1] for place in range(len(sequence))] for sequence in sequences]


def _held(trial: Trial) -> list[Prefix]:
    prefixes = _prefixes(trial)
    pieces = trial.result["pieces"]
    return [
        prefix for sequence, start, length in pieces for prefix in prefixes[sequence][start : start + length]
    ]


def one_node_for_a_prefix(trial: Trial) -> None:
    pairs = {pair for path in zip(_prefixes(trial), trial.result["nodes"]) for pair in zip(*path)}
    prefixes, nodes = {prefix for prefix, _ in pairs}, {node for _, node in pairs}
    if len(nodes) < len(pairs):
        raise Broken("tokens with other contexts are one node", trial.wanted["nodes"], trial.result["nodes"])
    if len(prefixes) < len(pairs):
        raise Broken("a prefix is computed twice", trial.wanted["nodes"], trial.result["nodes"])


def pieces_hold_each_prefix_once(trial: Trial) -> None:
    if sorted(_held(trial)) != sorted({prefix for path in _prefixes(trial) for prefix in path}):
        raise Broken(
            "the pieces do not hold each prefix once", trial.wanted["pieces"], trial.result["pieces"]
        )


def paths_are_the_sequences(trial: Trial) -> None:
    held = dict(enumerate(_held(trial)))
    if [[held.get(node) for node in path] for path in trial.result["nodes"]] != _prefixes(trial):
        raise Broken("a path is not its sequence", trial.wanted["nodes"], trial.result["nodes"])


sound = all_of(one_node_for_a_prefix, pieces_hold_each_prefix_once, paths_are_the_sequences)


def _with_positions(sequences: list[tuple[list[int], int]]) -> JsonObject:
    return {
        "ids": [ids for ids, _ in sequences],
        "positions": [list(range(first, first + len(ids))) for ids, first in sequences],
    }


_SEQUENCES = st.lists(
    st.tuples(st.lists(st.integers(1, 2), max_size=4), st.sampled_from([0, 0, 1])), max_size=6
)

SCENARIOS = [
    Scenario(
        "sequences",
        "plan_prefixes",
        {
            "SHARE-1": one_node_for_a_prefix,
            "SHARE-2": pieces_hold_each_prefix_once,
            "SHARE-3": paths_are_the_sequences,
        },
        cases(_SEQUENCES.map(_with_positions)),
    )
]


def _common(examples: list[JsonObject], first: int, second: int) -> int:
    pairs = zip(examples[first]["input_ids"], examples[second]["input_ids"])
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def truly_shared(trial: Trial) -> None:
    order, examples = trial.result["order"], trial.case.input
    expect("the order does not hold each document once", list(range(len(examples))), sorted(order))
    common = [0, *(_common(examples, first, second) for first, second in pairwise(order))]
    if any(claimed > true for claimed, true in zip(trial.result["shared"], common)):
        raise Broken("a document is said to share tokens that it does not", common, trial.result["shared"])


def _distinct(examples: list[JsonObject], documents: Iterable[int]) -> int:
    paths = [tuple(examples[document]["input_ids"]) for document in documents]
    return len({path[:end] for path in paths for end in range(1, len(path) + 1)})


def _rows_fit(trial: Trial, rows: list[list[list[int]]], limit: int) -> None:
    for row in rows:
        if (tokens := _distinct(trial.case.input, (document for document, _, _ in row))) > limit:
            raise Broken("a row has more distinct tokens than its limit", limit, tokens)


def _whole_and_once(trial: Trial, rows: list[list[list[int]]], limit: int) -> None:
    lengths = [len(example["input_ids"]) for example in trial.case.input]
    wanted = [[document, 0, length] for document, length in enumerate(lengths) if 0 < length <= limit]
    served = sorted(piece for row in rows for piece in row if lengths[piece[0]] <= limit)
    expect("the documents that fit are not each served whole, once", wanted, served)


def rows_fit(trial: Trial) -> None:
    _rows_fit(trial, list(chain.from_iterable(trial.result["steps"])), trial.option("max_length"))


def whole_and_once(trial: Trial) -> None:
    _whole_and_once(trial, list(chain.from_iterable(trial.result["steps"])), trial.option("max_length"))


def sound_micro_batches(trial: Trial) -> None:
    _whole_and_once(trial, trial.result["rows"], trial.option("max_tokens"))
    _rows_fit(trial, trial.result["rows"], trial.option("max_tokens"))
    if len(trial.result["rows"]) > len(trial.wanted["rows"]) == 1:
        raise Broken(
            "a tree that fits one micro-batch is divided", trial.wanted["rows"], trial.result["rows"]
        )


def _targets(batch: JsonObject) -> Counter[tuple[Path, int, int]]:
    """The weight of each target, by the tokens that a model sees before it and the position of the last one."""
    ids, labels, positions, weights = (
        list(chain.from_iterable(batch[key]))
        for key in ("tree_ids", "labels", "position_ids", "loss_weights")
    )
    paths: list[Path] = []
    for length, parent in zip(batch["run_lengths"], batch["run_parents"]):
        path = paths[parent] if 0 <= parent < len(paths) else ()
        for token in ids[len(paths) : len(paths) + length]:
            path = (*path, token)
            paths.append(path)
    targets: Counter[tuple[Path, int, int]] = Counter()
    for path, position, label, weight in zip(paths, positions, labels[1:], weights[1:]):
        if label != IGNORE:
            targets[path, position, label] += weight
    return targets


def true_contexts(trial: Trial) -> None:
    expect(
        "targets do not follow their own documents' tokens",
        sorted(_targets(trial.wanted)),
        sorted(_targets(trial.result)),
    )


def true_weights(trial: Trial) -> None:
    wanted, actual = (sorted(_targets(batch).items()) for batch in (trial.wanted, trial.result))
    expect("targets do not count as they do in the flat documents", wanted, actual)


sound_steps = all_of(rows_fit, whole_and_once)
sound_batch = all_of(true_contexts, true_weights)


def _in_one_row(examples: list[JsonObject]) -> JsonObject:
    """Each piece claims more than it may share."""
    row = [[number, 0, len(example["input_ids"])] for number, example in enumerate(examples)]
    return {"examples": examples, "rows": [row], "shared": [[0, *(length for _, _, length in row[1:])]]}


_EXAMPLES = st.lists(st.lists(st.integers(1, 2), max_size=4), min_size=1, max_size=6).map(
    lambda endings: [{"input_ids": [5, 6, *ending]} for ending in endings]
)

SCENARIOS += [
    Scenario("forests", "find_trees", {"SHARE-4": truly_shared}, cases(_EXAMPLES, share=True), share=0.25),
    Scenario(
        "rows-of-trees",
        "tree_steps",
        {"SHARE-5": rows_fit, "SHARE-6": whole_and_once},
        cases(_EXAMPLES, share=True, max_length=st.integers(6, 12), rows_per_step=2),
        share=0.25,
    ),
    Scenario(
        "batches-of-trees",
        "tree_batch",
        {"SHARE-7": true_contexts, "SHARE-8": true_weights},
        cases(_EXAMPLES.map(_in_one_row), pad_token_id=0),
        share=0.25,
    ),
    Scenario(
        "micro-batches-of-trees",
        "plan_tree_micro_batches",
        {"MICRO-8": sound_micro_batches},
        cases(_EXAMPLES, max_tokens=st.integers(6, 12)),
        share=0.25,
    ),
]
