"""What a whole pipeline keeps, from examples to the batches of an epoch. The audit judges it."""

from collections.abc import Sequence
from itertools import product

from batchspec.conformance.auditing.auditor import audit
from batchspec.conformance.auditing.kinds import EXAMPLE_MEAN
from batchspec.conformance.auditing.report import Finding
from batchspec.conformance.checks.packed_steps import fit_in_rows
from batchspec.conformance.meaning.decoding import decode
from batchspec.conformance.scenario import Scenario, fill, natural_lengths
from batchspec.conformance.trial import Case, Trial
from batchspec.conformance.verdicts import Broken, Crash, expect
from batchspec.spec.columns import IGNORE

_LIMIT = 32  # Some packers take only powers of two.
_FREE = ("cut", "drop_long", "split", "added_tokens")


def _is_allowed(trial: Trial, finding: Finding) -> bool:
    """Training may leave out less than a step. What becomes of an example that is too long is free."""
    if finding.kind in ("lost", "cut"):
        limit = trial.option("max_length")
        lengths = [len(trial.case.input[number]["input_ids"]) for number in finding.examples]
        spare_rows = 0 if trial.option("evaluation") else trial.option("rows_per_step", 1) - 1
        return fit_in_rows([length for length in lengths if length <= limit], spare_rows, limit)
    return finding.kind == "no targets" or finding.message == EXAMPLE_MEAN.message


def sound(trial: Trial) -> None:
    limit, world_size = trial.option("max_length"), trial.option("world_size", 1)
    if limit % (trial.option("pad_to_multiple_of") or 1) and isinstance(trial.outcome, Crash):
        return  # COLL-3 refuses such a multiple.
    ranks = [trial.varied(rank=rank) for rank in range(world_size)]
    counts = [len(rank.raw) for rank in ranks]
    if len(set(counts)) > 1:
        raise Broken("the ranks have unequal numbers of steps", "the same on each", counts, rule="STEP-1")
    batches = [batch for rank in ranks for batch in rank.raw]
    examples = [{"labels": example["input_ids"], **example} for example in trial.case.input]
    causes = audit(batches, examples, max_length=limit, intended=_FREE).findings
    for finding in (own for cause in causes for own in (cause, *cause.consequences)):
        if finding.harmful and not _is_allowed(trial, finding):
            rule = "STEP-7" if finding.kind == "lost" and trial.option("evaluation") else finding.rule or None
            message = finding.message if finding.rule else f"{finding.message}. {finding.case}"
            raise Broken(
                message,
                "none",
                f"{finding.extent}. {finding.case}",
                rule=rule,
                harm=finding.harm.partition(" If it is meant")[0],
            )
    # The audit takes a batch of one row as padding-free. Here it is known how many rows it stands for.
    widest = max(decode(batch).sheet.width for batch in batches)
    if widest > (most := limit * trial.option("rows_per_step", 1) // world_size):
        raise Broken("rows are longer than max_length", f"at most {most}", widest, rule="TRUNC-2")
    expect("the examples were changed", trial.case.input, trial.input_afterwards)


def _order(trial: Trial) -> list[list[int]]:
    return [decode(batch).tokens.tolist() for batch in trial.raw]


def reshuffled(trial: Trial) -> None:
    sound(trial)
    expect("the same options gave other batches", _order(trial), _order(trial.again()))
    if _order(trial) == _order(trial.varied(epoch=0, seed=0)):
        raise Broken("the seed or the epoch has no effect", "another order", _order(trial)[:2])


def other_leftovers(trial: Trial) -> None:
    """Every row is one document, so what is left out of one epoch must come in another."""
    seen = {token for epoch in range(5) for batch in _order(trial.varied(epoch=epoch)) for token in batch}
    never = [
        number for number, example in enumerate(trial.case.input) if seen.isdisjoint(example["input_ids"])
    ]
    expect("the same documents are left out of every epoch", [], never)


def _case(lengths: Sequence[int], prompts: bool = False, max_length: int = _LIMIT, **options: object) -> Case:
    examples = [{"input_ids": [token + 999 for token in ids]} for ids in fill(lengths)]
    for example in examples if prompts else ():
        ids = example["input_ids"]
        example["labels"] = [IGNORE] * (len(ids) // 2) + ids[len(ids) // 2 :]
    return Case(examples, {"max_length": max_length, **options})


def _scenario(name: str, rule: str, cases: list[Case]) -> Scenario:
    return Scenario(name, "epoch_batches", {rule: sound}, fixed=cases, broad=True)


_FEW = [5, 3, 9, 4, 12, 2, 7]
_FITTING = [min(length, _LIMIT) for length in natural_lengths(150, 8)]
_AROUND_HALF = [_LIMIT // 2 + 1, _LIMIT // 2 - 1] * 15  # Their order decides how many rows they need.
_TOO_LONG = [_LIMIT + 1, 5, 2 * _LIMIT, _LIMIT, 3, 2 * _LIMIT + 5, _LIMIT - 1]

SCENARIOS = [
    _scenario("pipeline", "PACK-2", [_case(_FEW), _case(_FITTING), _case(_FITTING, rows_per_step=4)]),
    _scenario("pipeline-with-prompts", "COLL-2", [_case(_FEW, True), _case(_FITTING, True, rows_per_step=3)]),
    _scenario("pipeline-long-examples", "TRUNC-2", [_case(_TOO_LONG), _case(_TOO_LONG, True)]),
    _scenario(
        "pipeline-multiple",
        "TRUNC-2",
        [_case([9, 10, 4, 5], True, limit, pad_to_multiple_of=8) for limit in (16, 10)],
    ),
    _scenario(
        "pipeline-odd-limit", "TRUNC-2", [_case([9, 10, 4, 5], prompts, 10) for prompts in (True, False)]
    ),
    _scenario("pipeline-real-sizes", "PACK-2", [_case([*natural_lengths(20, 60), 300, 512], True, 512)]),
    _scenario(
        "pipeline-epochs",
        "STEP-5",
        [_case(_FITTING, True, seed=seed, epoch=epoch) for seed, epoch in product((0, 1), (1, 2))],
    ),
    _scenario(
        "pipeline-uneven-epochs", "STEP-5", [_case(_AROUND_HALF, True, epoch=epoch) for epoch in range(6)]
    ),
    _scenario(
        "pipeline-ranks",
        "STEP-1",
        [
            _case(_FITTING[:61], True, rows_per_step=rows, world_size=size, epoch=epoch)
            for rows, size, epoch in ((4, 2, 0), (4, 4, 1), (9, 9, 1))
        ],
    ),
    _scenario(
        "pipeline-evaluation",
        "STEP-7",
        [
            _case([_LIMIT - 1] * count, True, rows_per_step=4, evaluation=True, world_size=size)
            for size, count in ((1, 9), (1, 8), (2, 9), (2, 10), (2, 11), (4, 9))
        ],
    ),
    Scenario(
        "pipeline-leftovers",
        "epoch_batches",
        {"STEP-5": other_leftovers},
        fixed=[_case(range(_LIMIT // 2 + 1, _LIMIT // 2 + 14), True, rows_per_step=4)],
        broad=True,
    ),
    Scenario(
        "pipeline-orders",
        "epoch_batches",
        {"STEP-2": reshuffled},
        fixed=[_case(_FITTING[:40], True, **{name: 1}) for name in ("seed", "epoch")],
        broad=True,
    ),
]
