"""The position in the data that a checkpoint holds, and whether a run may go on from it."""

import copy
import json
import math
from functools import cached_property
from pathlib import Path
from typing import cast

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput, get_last_checkpoint

from batchspec.fast import Feed, MixedSampler, StreamSampler
from batchspec.fast.feed.position import digest_examples
from batchspec.fast.feed.sampled import StoreSampler
from batchspec.spec import StateError
from batchspec.spec.sampler import SavedPosition, steps_spanned
from batchspec.spec.shapes import Indexed, JsonObject
from batchspec.spec.states import AS_IT_WAS, OtherDataError
from batchspec.train.trainers.columns import is_stream
from batchspec.train.trainers.overrides.setup import TakenOver
from batchspec.train.upstream.accelerate import allow_data_parallel

FILE = "batchspec_state.json"
FORMAT = 2

_EXAMPLES, _DIGEST = "number of examples", "data set, by its digest"
_NEW_DATA = (
    "To go on with other data, give the trainer only examples that this run has not seen, and set "
    "ignore_data_skip=True."
)


class CheckpointOverrides(TakenOver):
    """Saving and resuming. The trainer skips no batch: the feed is put where the checkpoint says."""

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *arguments: object, **options: object
    ) -> TrainOutput:
        folder = resume_from_checkpoint
        if folder is True:
            folder = (
                get_last_checkpoint(self.args.output_dir) if Path(self.args.output_dir).is_dir() else None
            )
        self.batchspec_feed = copy.copy(self.batchspec_setup.feed)
        if folder and Path(cast(str, folder)).is_dir():
            self._resume(Path(cast(str, folder)))
        allow_data_parallel(self)
        try:
            return super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            self.is_in_train = False  # The trainer leaves it on after an error.

    def start_of_training(self, epoch: int, skipped_batches: int) -> tuple[int, int]:
        feed = self.batchspec_feed
        if feed is None:
            return epoch, skipped_batches
        return feed.epoch + feed.epoch_is_over, 0

    def before_saving(self, folder: Path) -> None:
        state: JsonObject = {"format": FORMAT, "run": self._facts(FORMAT)}
        feed = self.batchspec_feed
        if feed is not None:
            state["sampler"] = feed.state_dict()
        if feed is not None and not isinstance(feed.sampler, StreamSampler):
            state["plan"] = feed.plan_dict() | {"share": self.batchspec_setup.evaluation.share}
        folder.mkdir(parents=True, exist_ok=True)
        # The trainer writes this file last. So a checkpoint is whole if it has one, also over an earlier run's.
        (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        (folder / FILE).write_text(json.dumps(state, indent=2) + "\n", encoding="utf-8")

    def _facts(self, file_format: int) -> JsonObject:
        """What must stay the same for a position to mean the same batches, beside what the feed's state holds."""
        setup = self.batchspec_setup
        if is_stream(setup.examples):
            return setup.settings
        if file_format > 1 and setup.feed is not None and isinstance(setup.feed.sampler, MixedSampler):
            return {"call": setup.settings["call"]}  # Its sources and its stages may grow.
        return setup.settings | self._facts_of_examples

    @cached_property
    def _facts_of_examples(self) -> JsonObject:
        examples = cast(Indexed, self.batchspec_setup.examples)
        if self.batchspec_setup.feed is not None and getattr(examples, "identity", None) is not None:
            # The feed's state has that identity. A digest of some examples would fetch as many shards.
            return {_EXAMPLES: len(examples)}
        facts = {_EXAMPLES: len(examples), _DIGEST: digest_examples(examples)}
        return {name: value for name, value in facts.items() if value is not None}

    def _resume(self, folder: Path) -> None:
        progress, feed = _read_json(folder / TRAINER_STATE_NAME), self.batchspec_feed
        if progress is None:
            raise StateError(
                f"{folder} is unfinished: its run ended while saving it. {_whole_one(folder)}", "STEP-3"
            )
        if self.args.ignore_data_skip:
            if feed is not None:
                self._refuse_unreached_data(feed, folder, progress["global_step"])
                _pass_over_position(feed, progress["global_step"])
        elif (folder / FILE).exists():
            self._load_position(folder)
        elif feed is not None:
            _infer_position(feed, folder, progress)

    def _refuse_unreached_data(self, feed: Feed, folder: Path, global_step: int) -> None:
        """The steps so far count against the run's epochs, which may then end before new data is through."""
        saved = (_read_json(folder / FILE) or {}).get("run", {})
        if self.args.max_steps > 0 or all(
            saved.get(name) == fact for name, fact in self._facts_of_examples.items()
        ):
            return
        left = max(0, math.ceil(self.args.num_train_epochs * len(feed)) - global_step)
        if left < len(feed):
            raise StateError(
                f"the {global_step:,} steps of {folder} count against num_train_epochs, so only {left:,} of the new "
                f"data's {len(feed):,} steps would be trained. Set max_steps={global_step + len(feed)}, or load the "
                "weights into a new run that does not resume.",
                "STEP-4",
            )

    def _load_position(self, folder: Path) -> None:
        state, feed = _read_json(folder / FILE), self.batchspec_feed
        if state is None or state.get("format") not in (1, FORMAT) or not isinstance(state.get("run"), dict):
            raise StateError(
                f"{folder / FILE} is damaged, or from a later release. Resume from an earlier checkpoint, or upgrade "
                "batchspec.",
                "STEP-3",
            )
        # A mixture takes new data as a new source, and its feed says so.
        is_mixture = feed is not None and isinstance(feed.sampler, MixedSampler)
        new_data = "" if is_mixture else f" {_NEW_DATA}"
        if is_mixture and state["format"] == 1:
            _load_feed(
                cast(Feed, feed), state, folder, new_data
            )  # Its refusal tells how to change such a run.
        for name, value in self._facts(state["format"]).items():
            if state["run"].get(name) != value:
                raise StateError(
                    f"{folder} is from a run with another {name}: {state['run'].get(name)!r}, and now {value!r}. "
                    f"{AS_IT_WAS}{new_data if name in (_EXAMPLES, _DIGEST) else ''}",
                    "STEP-4",
                )
        if feed is not None:
            _load_feed(feed, state, folder, new_data)


def _load_feed(feed: Feed, state: JsonObject, folder: Path, new_data: str) -> None:
    try:
        feed.load_state_dict(state.get("sampler", {}))
    except StateError as error:
        words = str(error).removeprefix(f"{error.rule}: ")
        advice = new_data if isinstance(error, OtherDataError) else ""
        raise StateError(f"in {folder}, {words}{advice}", error.rule) from None


def _go_to(feed: Feed, sampler: StoreSampler, epoch: int, next_step: int) -> None:
    feed.load_state_dict(sampler.state_at(SavedPosition(epoch, next_step, 0)))


def _pass_over_position(feed: Feed, global_step: int) -> None:
    """Under ``ignore_data_skip`` an epoch begins anew. A mixture's stages go by the step, so it goes on from there."""
    sampler = feed.sampler
    if isinstance(sampler, StreamSampler):
        return
    behind = steps_spanned(global_step, sampler.skip)
    if isinstance(sampler, MixedSampler):
        _go_to(feed, sampler, 0, min(behind, sampler.num_steps))
    else:
        feed.set_epoch(behind // sampler.num_steps)


def _infer_position(feed: Feed, folder: Path, progress: JsonObject) -> None:
    """A checkpoint without our file tells only how many steps its epochs had. They had no short last step."""
    sampler, done = feed.sampler, progress["global_step"]
    steps = round(done / progress["epoch"]) if progress.get("epoch") else 0
    if isinstance(sampler, StreamSampler) or not steps or sampler.num_steps not in (steps, steps + 1):
        raise StateError(
            f"{folder} has no {FILE}, and its {steps:,} steps an epoch are not this run's. {AS_IT_WAS} {_NEW_DATA}",
            "STEP-4",
        )
    if isinstance(sampler, MixedSampler):
        _go_to(feed, sampler, 0, done)
    else:
        _go_to(feed, sampler, *divmod(done, steps))


def _read_json(path: Path) -> JsonObject | None:
    """None if the file is missing or half written."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def _whole_one(unfinished: Path) -> str:
    """Names the checkpoint that was finished last. One with a higher number may be an earlier run's."""
    marks = unfinished.parent.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
    whole = [
        (mark.stat().st_mtime_ns, state["global_step"], mark) for mark in marks if (state := _read_json(mark))
    ]
    if not whole:
        return "There is no whole checkpoint beside it, so start the run anew."
    return f"Resume from the last whole one, {max(whole)[2].parent}."
