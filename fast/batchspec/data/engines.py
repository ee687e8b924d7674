"""Where the work runs: in this process, or on a Ray cluster. The tasks are the same, and so are the results."""

import logging
import os
import pickle
import platform
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from batchspec.fast.storage.stamps import Stamp
from batchspec.spec import BatchSpecError, OptionError
from batchspec.spec.errors import require
from batchspec.spec.options.checks import check_choice, check_integer

Result = TypeVar("Result")
Advance = Callable[[int], None]
Task = Callable[[Advance], Result]
"""A piece of work that pickles. It reports its progress to its argument.

It is run again if its worker dies, so it must write its files from their start, under names that do not vary.
"""

_ATTEMPTS = 4
_SHARE = "Put the inputs, the output and TMPDIR on storage that every machine mounts at the same path."


class Engine:
    """Runs tasks one after another in this process."""

    local = True

    def run(self, tasks: Iterable[Task[Result]], advance: Advance) -> list[Result]:
        """Each task's result, in order."""
        return [task(advance) for task in tasks]

    def require_visible(self, stamps: Sequence[Stamp]) -> None:
        """Refuse to go on unless every machine that may run a task finds these files as this process does."""


def _first_difference(stamps: Sequence[Stamp]) -> str | None:
    """In words, the first file that this machine does not find as it was stamped."""
    for stamp in stamps:
        try:
            if not stamp.has_content_of(Stamp.of(stamp.path)):
                return f"finds another file at {stamp.path}"
        except OSError as error:
            return f"cannot see {stamp.path}: {error.strerror}"
    return None


def _count_attempt(task: Path) -> None:
    """Refuse a task that keeps killing its worker, which Ray Data would retry for ever."""
    for attempt in range(_ATTEMPTS):
        if not (trace := task.with_suffix(f".attempt-{attempt}")).exists():
            trace.touch()
            return
    raise OptionError(
        f"a Ray worker died {_ATTEMPTS} times in one task. It may have run out of memory, or an input "
        "may have been cut while it was read. Check the inputs, or use fewer --workers."
    )


class _Worker:
    def __init__(self, current_folder: str) -> None:
        if os.path.isdir(current_folder):  # So that a relative path means what it does in the driver.
            os.chdir(current_folder)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        done = []
        for name in batch["task"]:
            path, amounts = Path(name), list[int]()
            try:
                _count_attempt(path)
                result = pickle.loads(path.read_bytes())(amounts.append)
            except FileNotFoundError as error:
                result = OptionError(
                    f"the Ray node {platform.node()} cannot see {error.filename or error}. {_SHARE}"
                )
            except (BatchSpecError, OSError) as error:
                result = error
            done.append(pickle.dumps((str(name), sum(amounts), result)).hex())
        return {"done": done}


class RayEngine(Engine):
    """Runs tasks on a pool of Ray Data actors. They wait as files in `folder`, which all machines must see."""

    local = False

    def __init__(self, folder: Path, workers: int) -> None:
        self.folder, self.workers = folder, workers

    def run(self, tasks: Iterable[Task[Result]], advance: Advance) -> list[Result]:
        results: dict[str, Any] = {}
        for task in tasks:
            # No name is used twice, because a network file system may remember an earlier file.
            (path := self.folder / f"task-{uuid.uuid4().hex}").touch(0o600)  # It may hold a bucket's keys.
            path.write_bytes(pickle.dumps(task))
            results[str(path)] = None
        with redirect_stdout(sys.stderr):  # Ray prints the news of a dead worker, which would spoil --json.
            for row in self._finished(list(results)) if results else ():
                name, amount, results[name] = pickle.loads(bytes.fromhex(row["done"]))
                advance(amount)
        for result in results.values():  # The first in order, as the local engine would raise.
            if isinstance(result, Exception):
                raise result
        return list(results.values())

    def _finished(self, names: list[str]) -> Iterator[dict[str, str]]:
        data = require("ray.data", "ray")
        items = data.from_items([{"task": name} for name in names], override_num_blocks=len(names))
        pool = data.ActorPoolStrategy(size=min(self.workers, len(names)), max_tasks_in_flight_per_actor=1)
        finished = items.map_batches(
            _Worker, fn_constructor_args=(os.getcwd(),), compute=pool, batch_size=None
        )
        yield from finished.iter_rows()

    def require_visible(self, stamps: Sequence[Stamp]) -> None:
        """All nodes look at once, and need no free processor to do so."""
        ray, strategies = require("ray", "ray"), require("ray.util.scheduling_strategies", "ray")
        look, shared = ray.remote(num_cpus=0)(_first_difference), ray.put(stamps)
        answers = {}
        for node in ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                name = (
                    f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node['NodeID'][:8]})"
                )
                there = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                answers[name] = look.options(scheduling_strategy=there).remote(shared)
        for name, answer in answers.items():
            try:
                difference = ray.get(answer)
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise OptionError(
                    f"the Ray node {name} cannot run batchspec ({cause}). Install the same version there."
                ) from None
            if difference is not None:
                raise OptionError(f"the Ray node {name} {difference}. {_SHARE}")


@contextmanager
def start_engine(name: str, folder: Path, ray_address: str | None, workers: int | None) -> Iterator[Engine]:
    """The engine called `name`. Ray is started or joined unless this process has done so already."""
    if check_choice("engine", name, ("local", "ray"), None) == "local":
        if ray_address is not None or workers is not None:
            raise OptionError("--ray-address and --workers need --engine ray.")
        yield Engine()
        return
    if workers is not None:
        check_integer("workers", workers, None)
    ray, data = require("ray", "ray"), require("ray.data", "ray")
    ours = not ray.is_initialized()
    if ours:
        local = {"include_dashboard": False} if ray_address in (None, "local") else {}
        try:
            ray.init(
                address=ray_address or "local", logging_level=logging.ERROR, log_to_driver=False, **local
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise OptionError(f"Ray cannot be started or joined: {error} Check --ray-address.") from None
        data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        processors = max(1, int(ray.cluster_resources().get("CPU", 1)))
        engine = RayEngine(folder, min(workers or processors, processors))
        # A node may have a folder of its own under the same name. It cannot have this file.
        (witness := folder / f"witness-{uuid.uuid4().hex}").touch()
        engine.require_visible([Stamp.of(witness)])
        yield engine
    finally:
        if ours:
            ray.shutdown()
