"""What each rank works out for itself must be the same in every process."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchspec.conformance.calling import offers
from batchspec.conformance.meaning.decoding import decode
from batchspec.conformance.processes.apart import CannotRunApart, items_in, run_apart
from batchspec.conformance.scenario import Scenario, fill, natural_lengths
from batchspec.conformance.trial import Case, Trial
from batchspec.conformance.verdicts import Broken, NotReached

_LENGTHS = [min(length, 32) for length in natural_lengths(80, 12)]
_PACKED = {"max_length": 32, "rows_per_step": 2, "seed": 3}
_CASES = {
    "packed_steps": Case(_LENGTHS, _PACKED | {"epoch": 1}),
    "epoch_batches": Case(
        [{"input_ids": [token + 999 for token in ids]} for ids in fill(_LENGTHS)], _PACKED | {"epoch": 1}
    ),
    "dd_steps": Case(
        _LENGTHS * 2, {"tokens_per_step": 32, "min_length": 4, "max_length": 16, "seed": 3, "epoch": 1}
    ),
    "mixed_steps": Case(
        {"web": _LENGTHS[:30], "code": _LENGTHS[30:60], "math": _LENGTHS[60:]},
        _PACKED | {"weights": {"web": 1, "code": 1, "math": 1}, "steps": 8},
    ),
}


def _order(trial: Trial) -> Any:
    if trial.function == "epoch_batches":
        return [decode(batch).tokens.tolist() for batch in trial.raw]
    return trial.result["steps"]


def _orders(adapter: object, functions: list[str]) -> Iterator[Any]:
    for function in functions:
        trial = Trial(adapter, function, _CASES[function])
        yield None if isinstance(trial.outcome, Exception) else _order(trial)


def same_elsewhere(trial: Trial) -> None:
    """One other process serves all the adapter's samplers."""
    here = _order(trial)
    if "elsewhere" not in trial.notes:
        functions = [function for function in _CASES if offers(trial.adapter, function)]
        with TemporaryDirectory(prefix="batchspec-check-") as folder:
            try:
                run_apart(partial(_orders, trial.adapter, functions), 1, Path(folder, "orders"))
            except CannotRunApart as error:
                raise NotReached(f"the adapter cannot run in another process ({error})") from None
            for function, order in zip(functions, items_in(Path(folder, "orders")), strict=True):
                trial.other(function, _CASES[function]).notes["elsewhere"] = order
    if trial.notes["elsewhere"] is None:
        raise NotReached("the adapter raises in another process")
    if trial.notes["elsewhere"] != here:
        raise Broken(
            "the same options give another order in another process, as a seed from hash() or a set of strings does",
            "one order on every rank",
            here[:2],
            harm="the ranks divide different orders, so some data is trained on twice, and other data never.",
        )


SCENARIOS = [
    Scenario(
        f"{function.split('_')[0]}-in-another-process",
        function,
        {"STEP-2": same_elsewhere},
        fixed=[case],
        broad=True,
    )
    for function, case in _CASES.items()
]
