"""The ledger in a trainer's log."""

import warnings

from batchspec.fast import StreamSampler
from batchspec.spec import BatchSpecWarning, Ledger
from batchspec.train.trainers.overrides.setup import TakenOver


class LogOverrides(TakenOver):
    """Adds the counts to each entry that has a training loss."""

    _warned_of_cuts: frozenset[str] = frozenset()

    def log(self, logs: dict[str, float], *arguments: object, **options: object) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs |= {f"batchspec/{name}": value for name, value in self._counts().items()}
        super().log(logs, *arguments, **options)

    def _counts(self) -> dict[str, float]:
        setup, feed = self.batchspec_setup, self.batchspec_feed
        ledger = setup.screened + (setup.collator.ledger if feed is None else feed.ledger)
        self.warn_of_cuts(ledger, "training", "The log counts them as batchspec/dropped_truncated.")
        counts: dict[str, float] = {f"dropped_{reason}": count for reason, count in ledger.dropped.items()}
        for name in ("tokens_in", "tokens_out", "untrainable", "fill"):
            counts[name] = getattr(ledger, name)
        if feed is not None and not isinstance(feed.sampler, StreamSampler):
            counts["step"] = feed.last_step
        if feed is not None and setup.mixed:
            for name, usage in feed.usage().items():
                counts[f"tokens/{name}"], counts[f"passes/{name}"] = usage.tokens, usage.passes
        return counts

    def warn_of_cuts(self, ledger: Ledger, activity: str, remark: str) -> None:
        """Once for each activity. Where batchspec samples, the call has warned of the cuts."""
        if (
            self.batchspec_feed is not None
            or "truncated" not in ledger.dropped
            or activity in self._warned_of_cuts
        ):
            return
        self._warned_of_cuts |= {activity}
        message = (
            f"TRUNC-1: the collator has cut {ledger.dropped['truncated']:,} of {ledger.tokens_in:,} tokens so far in "
            f"{activity}. {remark}"
        )
        warnings.warn(message, BatchSpecWarning, stacklevel=4)
