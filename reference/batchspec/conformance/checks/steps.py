"""What every sampler keeps across ranks, seeds and epochs, whatever its random generator."""

from collections import Counter
from itertools import product
from typing import Any

from batchspec.conformance.scenario import Invariant
from batchspec.conformance.trial import Trial
from batchspec.conformance.verdicts import Broken, expect
from batchspec.spec import Piece

_REPLAY = "each epoch replays an earlier one, or another run's."


def served(trial: Trial) -> list[Piece]:
    return [Piece(*piece) for step in trial.result["steps"] for row in step for piece in row]


def content(steps: list[Any]) -> list[Any]:
    """The steps without what is free: the order of rows and of pieces, and empty rows."""
    return [sorted(sorted(row) for row in step if row) for step in steps]


def no_repeats(trial: Trial) -> None:
    repeated = [piece for piece, count in Counter(served(trial)).items() if count > 1]
    expect("pieces repeat within an epoch", [], repeated)


def only_planned(planned: set[Piece], pieces: list[Piece]) -> None:
    if strange := sorted(set(pieces) - planned):
        documents = {piece.document for piece in strange}
        wanted = sorted(piece for piece in planned if piece.document in documents)
        harm = "documents are cut in other places than was asked for."
        raise Broken("a step holds pieces that the strategy does not make", wanted, strange, harm=harm)


def counted(trial: Trial) -> None:
    """If there is a ledger, it counts what all ranks are served."""
    if "ledger" in trial.result and trial.option("world_size", 1) == 1:
        ledger, tokens = trial.result["ledger"], sum(piece.length for piece in served(trial))
        expect("the ledger's tokens_out is off", tokens, ledger.get("tokens_out", tokens), trivial=True)
        if "dropped" in ledger:
            lost = sum(trial.case.input) - tokens
            expect("the ledger's dropped is off", lost, sum(ledger["dropped"].values()), trivial=True)


def few_shards_at_a_time(trial: Trial) -> None:
    """STEP-14, for one source and one bucket: in a pass, no more shards are begun and unfinished than a window has."""
    shard_of = [shard for shard, size in enumerate(trial.option("shard_sizes")) for _ in range(size)]
    shards = [shard_of[piece.document] for piece in dict.fromkeys(served(trial))]
    for at in range(len(shards)):
        under_way = set(shards[: at + 1]) & set(shards[at:])
        if len(under_way) > trial.option("shard_window"):
            raise Broken("too many shards are read at once", trial.option("shard_window"), sorted(under_way))


def shares(trial: Trial) -> list[Trial]:
    """Each rank's trial. They have as many steps."""
    ranks = [trial.varied(rank=rank) for rank in range(trial.option("world_size", 1))]
    counts = [len(rank.result["steps"]) for rank in ranks]
    if len(set(counts)) > 1:
        raise Broken("the ranks have unequal numbers of steps", "the same on each", counts, rule="STEP-1")
    return ranks


def ranks_join(trial: Trial) -> None:
    each = trial.option("micro_batches", 1)
    whole = trial.varied(rank=0, world_size=1, **({"micro_batches": 1} if each > 1 else {}))
    ranks = shares(trial)
    steps = [rank.result["steps"] for rank in ranks]
    wanted, actual = Counter(served(whole)), Counter(piece for rank in ranks for piece in served(rank))
    if wanted != actual:
        differences = {"lost": list(wanted - actual), "extra": list(actual - wanted)}
        harm = "some data is trained on twice in an epoch, and other data never."
        raise Broken(
            "the ranks together do not serve what one rank would", "the same pieces", differences, harm=harm
        )
    joined = [
        [row for share in steps for batch in share[first : first + each] for row in batch]
        for first in range(0, len(steps[0]), each)
    ]
    expect("the ranks' shares are not the one-rank steps", content(whole.result["steps"]), content(joined))
    if not trial.option("evaluation"):
        for batches in list(zip(*steps))[:-each]:  # The last step may be short.
            expect("the ranks' shares are unequal", [len(batches[0])] * len(batches), list(map(len, batches)))


def reseeded(name: str) -> Invariant:
    def verify(trial: Trial) -> None:
        steps = trial.result["steps"]
        expect("the same options gave other steps", steps, trial.again().result["steps"])
        other = trial.varied(**{name: trial.option(name, 0) + 1}).result["steps"]
        if content(other) == content(steps) and len(served(trial)) > 20:
            raise Broken(f"the {name} has no effect", "another order", steps[:4])

    return verify


def seeds_do_not_collide(trial: Trial) -> None:
    if trial.varied(seed=1, epoch=0).result["steps"] == trial.varied(seed=0, epoch=1).result["steps"]:
        raise Broken(
            "seed 1 in epoch 0 replays seed 0 in epoch 1", "another order", trial.result["steps"][:4]
        )


def fresh_orders(trial: Trial) -> None:
    """No two seeds and epochs give one order, and each gives the same order again."""
    seen: dict[str, tuple[int, int]] = {}
    for seed, epoch in product((0, 1, 2), (0, 1, 2, 3)):
        run = trial.varied(seed=seed, epoch=epoch)
        steps = run.result["steps"]
        first_seed, first_epoch = seen.setdefault(repr(content(steps)), (seed, epoch))
        if (first_seed, first_epoch) != (seed, epoch):
            message = f"seed {seed} in epoch {epoch} replays seed {first_seed} in epoch {first_epoch}"
            rule = "RAND-1" if seed != first_seed and epoch != first_epoch else "STEP-2"
            raise Broken(message, "another order", steps[:4], rule=rule, harm=_REPLAY)
    for seed, epoch in ((0, 1), (1, 0), (2, 3)):
        run = trial.varied(seed=seed, epoch=epoch)
        expect("the same options gave other steps", run.result["steps"], run.again().result["steps"])
