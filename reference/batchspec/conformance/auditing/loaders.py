"""Getting each rank's batches for each epoch, under the usual names."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.findings import Findings
from batchspec.conformance.meaning import reading
from batchspec.conformance.meaning.faults import Kind, Undecodable
from batchspec.conformance.meaning.forms import Naming
from batchspec.conformance.meaning.reading import Array, as_array
from batchspec.conformance.processes.apart import CannotRunApart, items_in, run_apart
from batchspec.spec import InputError, OptionError

_WATCHED = (*reading.TOKENS, "labels", *reading.SHIFTED_LABELS, *reading.POSITIONS, *reading.WEIGHTS)


class Mishap(NamedTuple):
    """What went wrong while a batch was fetched."""

    kind: Kind
    detail: str


Event = dict[str, Any] | Mishap | None
"""A batch, a mishap, or the end of an epoch."""


def is_function(batches: object) -> bool:
    return callable(batches) and not isinstance(batches, Iterable)


def check_batches(batches: object, world_size: int, epochs: int) -> None:
    if callable(batches) and is_function(batches):
        for name, count in (("rank", world_size), ("epoch", epochs)):
            if count > 1 and name not in _taken(batches, {name: 0}):
                raise OptionError(
                    f"the function that makes the batches takes no {name}. Give it that argument."
                )
    elif isinstance(batches, Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise InputError(f"batches is a {type(batches).__name__}. Give a DataLoader, or a list of batches.")
    elif world_size > 1:
        raise OptionError(
            "one loader is one rank's. With world_size, give a function of rank, world_size and epoch that makes it."
        )
    elif epochs > 1 and isinstance(batches, Iterator):
        raise OptionError(
            "an iterator has only one epoch. Give a loader, or a function of the epoch that makes it."
        )


def _taken(function: Callable[..., object], options: dict[str, int]) -> dict[str, int]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def _loader(batches: Any, rank: int, world_size: int, epoch: int, epochs: int) -> Any:
    if is_function(batches):
        return batches(**_taken(batches, {"rank": rank, "world_size": world_size, "epoch": epoch}))
    for owner in (batches, getattr(batches, "batch_sampler", None), getattr(batches, "sampler", None)):
        if epochs > 1 and hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)  # type: ignore[union-attr]
    return batches


def _events(batches: Any, naming: Naming, rank: int, world_size: int, epochs: int) -> Iterator[Event]:
    for epoch in range(epochs):
        held: list[tuple[str, Any, Array]] = []
        try:
            for batch in _loader(batches, rank, world_size, epoch, epochs):
                # The last batch must be as it was, now that the next one is made.
                for key, value, copy in held:
                    if not np.array_equal(as_array(key, value), copy, equal_nan=True):
                        yield Mishap(kinds.OVERWRITTEN, f"it changed {key} of the batch before it")
                held = []
                try:
                    named = naming.of_batch(batch)
                    keys = [key for key in named if key.endswith(_WATCHED) and named[key] is not None]
                    held = [(key, named[key], as_array(key, named[key]).copy()) for key in keys]
                except Undecodable as error:
                    yield Mishap(kinds.UNDECODABLE, str(error))
                else:
                    yield named
        except Exception as error:
            yield Mishap(kinds.RAISED, f"{type(error).__name__}: {error}")
        yield None


@contextmanager
def events_by_rank(
    batches: Any, naming: Naming, world_size: int, epochs: int, findings: Findings
) -> Iterator[list[Iterator[Event]]]:
    """Several ranks run one after another, each in a new process, and leave their batches in a temporary folder."""
    tasks = [partial(_events, batches, naming, rank, world_size, epochs) for rank in range(world_size)]
    if world_size == 1:
        yield [tasks[0]()]
        return
    with TemporaryDirectory(prefix="batchspec-audit-") as folder:
        files = [Path(folder, f"rank-{rank}") for rank in range(world_size)]
        try:
            for rank, task in enumerate(tasks):
                run_apart(task, rank, files[rank])
            events = [items_in(file) for file in files]
        except CannotRunApart as error:
            findings.note(
                f"Whether the ranks agree in processes of their own. They ran in this one, after: {error}"
            )
            events = [task() for task in tasks]
        yield events
