"""One step through the trainer's own code, against the same documents run alone."""

import copy
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchspec.conformance.auditing import kinds
from batchspec.conformance.auditing.inspection import excerpt
from batchspec.conformance.auditing.report import Audit, Finding, counted
from batchspec.conformance.meaning import faults
from batchspec.conformance.meaning.faults import Kind
from batchspec.conformance.meaning.reading import Array
from batchspec.conformance.stepping import causes
from batchspec.conformance.stepping.causes import NOISE_FACTOR, Cause, Evidence, LossReading, NotJudged
from batchspec.conformance.stepping.documents import LoneRunner, Pass, StepTokens, loss_scale
from batchspec.conformance.stepping.fetching import fetch_step, lost_boundaries, read_step
from batchspec.conformance.stepping.observing import take_gradient, tracing, watching
from batchspec.conformance.stepping.restoring import left_as_it_was
from batchspec.spec import OptionError

NOT_FINITE = Kind("not finite", "", "the gradient is not finite", "the first step ruins the weights.")

_LEAST_TOLERANCE = 1e-4
_MOST_TOLERANCE = 0.3
_HINTS = (
    faults.FLAT_MASK,
    faults.CACHE,
    faults.LEAK,
    faults.DISAGREEMENT,
    faults.POSITIONS,
    faults.FUTURE,
    faults.NO_KEY,
)
"""Faults of a batch that may be why its documents are not computed as they are alone."""


def judge_step(trainer: Any, step: int) -> Audit:
    judge = _StepJudge(trainer)
    try:
        _refuse_what_cannot_run(trainer)
        with left_as_it_was(trainer) as (stack, balances), trainer.accelerator.autocast():
            if balances:
                judge.notes.append("The balancing loss of the routers, if there is one. It was switched off.")
            judge.run(fetch_step(trainer, step, stack))
    except NotJudged as reason:
        return judge.audit(str(reason))
    except OptionError:
        raise
    except Exception as error:
        if trainer.args.world_size > 1:  # The other ranks would wait for this one.
            raise
        return judge.audit(f"the step raised {type(error).__name__}: {error}".rstrip("."))
    return judge.audit()


def _refuse_what_cannot_run(trainer: Any) -> None:
    model, args = trainer.model, trainer.args
    config, parallelism = (
        getattr(model, "config", None),
        getattr(trainer.accelerator, "parallelism_config", None),
    )
    is_divided = parallelism is not None and parallelism.non_data_parallel_size > 1
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_divided or args.n_gpu > 1:
        raise NotJudged(
            "the model is sharded or copied over devices. Audit the same trainer on one device, or under DDP"
        )
    if getattr(config, "is_encoder_decoder", False) or (
        hasattr(model, "can_generate") and not model.can_generate()
    ):
        raise NotJudged(f"{type(model).__name__} is no causal language model")
    if "lomo" in str(args.optim).lower():
        raise NotJudged("its optimizer changes the weights during the backward pass")


def _distance(given: Tensor, wanted: Tensor) -> float:
    return float((given - wanted).norm() / wanted.norm())


class _StepJudge:
    """Every decision is taken on values that all ranks have, so that they run the same passes."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._world_size = trainer, trainer.args.world_size
        self.notes: list[str] = []
        self._findings: list[Finding] = []
        self._counts = [0, 0, 0]
        self._error: float | None = None

    def audit(self, obstacle: str = "") -> Audit:
        if obstacle and self._findings:
            self.notes.insert(0, f"The gradient, since {obstacle}.")
        batches, tokens, targets = self._counts
        return Audit(batches, tokens, targets, self._findings, self.notes, self._error, obstacle)

    def _gathered(self, value: Any) -> list[Any]:
        values = [value] * self._world_size
        if self._world_size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def _summed(self, values: Tensor) -> Tensor:
        if self._world_size == 1:
            return values
        return self._trainer.accelerator.reduce(values.to(self._trainer.args.device), "sum").cpu()

    def run(self, fetched: Any) -> None:
        trainer = self._trainer
        self._decoded, keys = read_step(fetched, trainer.model)
        self._step = step = StepTokens.of(self._decoded, keys)
        counts = [len(self._decoded), len(step.tokens), np.count_nonzero(step.weights)]
        self._counts = np.sum(self._gathered(counts), axis=0).tolist()
        joined = lost_boundaries(fetched, self._decoded, trainer.train_dataset)
        self._findings = [finding for finding in self._gathered(joined) if finding is not None][:1]
        weights = self._gathered(np.bincount(step.batches, step.weights, len(self._decoded)))
        self._total = float(np.concatenate(weights).sum())
        if any(self._gathered(bool((step.weights < 0).any()))):
            raise NotJudged("the batches have negative weights, so their loss is no mean over targets")
        if not self._total:
            return self._add(Cause(kinds.EMPTY_STEP, ""))
        self._note_limits(np.concatenate(weights))

        self._runner = LoneRunner(trainer, max(own.sheet.size for own in self._decoded))
        given, alone = self._trainers_pass(fetched), self._lone_pass(step)
        if not torch.isfinite(alone.gradient).all() or not alone.gradient.any():
            raise NotJudged("the documents alone give no finite gradient, or none at all")
        if not torch.isfinite(given.gradient).all():
            return self._add(Cause(NOT_FINITE, "The documents alone give a finite one."), faults.NO_KEY)
        self._error = error = _distance(given.gradient, alone.gradient)
        self._add_faults(kinds.MISALIGNED)
        if error <= _LEAST_TOLERANCE:
            return self._look_for_a_faint_leak(fetched)
        again = self._lone_pass(step, self._rounding())
        tolerance = max(_LEAST_TOLERANCE, NOISE_FACTOR * _distance(again.gradient, alone.gradient))
        if error > tolerance:
            return self._explain(fetched, given, alone, again)
        if tolerance > _MOST_TOLERANCE:
            raise NotJudged("rounding moves this gradient too much to judge it. Audit the model in float32")
        self.notes.append(f"Errors of the gradient below {tolerance:.2g}, which rounding could make.")
        return self._look_for_a_faint_leak(fetched)

    def _look_for_a_faint_leak(self, fetched: Any) -> None:
        """Fresh weights may leak less than the tolerance, and more as they train. One document is traced back."""
        trainer, number, own = self._trainer, 0, np.zeros(self._decoded[0].sheet.size, bool)
        for at, decoded in enumerate(self._decoded):
            for span in decoded.documents():
                places, width = decoded.places[span], decoded.sheet.width
                follows = span.start > 0 and decoded.places[span.start - 1] // width == places[0] // width
                if follows and decoded.predicts[span].any():
                    number, own = at, np.isin(np.arange(decoded.sheet.size), places)
        if not any(self._gathered(bool(own.any()))) or self._runner.tap is trainer.model:
            return
        with tracing(trainer.model, self._runner.tap, torch.from_numpy(own)) as reached:
            trainer.training_step(trainer.model, copy.copy(fetched.batches[number]), fetched.items)
        case = ""
        if len(reached) == 1 and (strays := np.flatnonzero(reached[0].numpy() & ~own)).size:
            row, column = divmod(int(strays[-1]), self._decoded[number].sheet.width)
            case = f"Batch {number}, row {row}, column {column} is seen, faintly, by another document."
        if cases := [own_case for own_case in self._gathered(case) if own_case]:
            self._add(Cause(causes.MODEL_LEAK, cases[0]), *_HINTS)

    def _rounding(self) -> float:
        """The relative step of the precision that the model computes in."""
        device = self._trainer.args.device.type
        types = [
            parameter.dtype for parameter in self._trainer.model.parameters() if parameter.is_floating_point()
        ]
        if torch.is_autocast_enabled(device):
            types.append(torch.get_autocast_dtype(device))
        if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            types.append(torch.float16)
        return max(
            max(float(torch.finfo(own).eps) / 2 for own in types), float(torch.finfo(torch.float32).eps)
        )

    def _trainers_pass(self, fetched: Any) -> Pass:
        """As in training, but each rank keeps its gradient to itself. Their mean is taken here."""
        trainer, states, gradients, losses = self._trainer, [], [], []
        trainer.current_gradient_accumulation_steps = len(fetched.batches)
        for number, (batch, decoded) in enumerate(zip(fetched.batches, self._decoded)):
            trainer.accelerator.sync_gradients = number == len(fetched.batches) - 1
            with watching(self._runner.tap) as seen:
                losses.append(
                    float(trainer.training_step(trainer.model, copy.copy(batch), fetched.items).sum())
                )
            seen = [own for own in seen if own.gradients.any()] or seen[:1]
            if len(seen) == 1 and len(seen[0].states) == decoded.sheet.size:
                states.append(seen[0].states.numpy())
                gradients.append(seen[0].gradients.numpy())
        scale = loss_scale(trainer) * self._world_size
        gradient = self._summed(take_gradient(trainer.model)) / scale
        if len(states) < len(losses):
            return Pass(gradient, None, None, np.array(losses))
        return Pass(gradient, np.concatenate(states), np.concatenate(gradients) / scale, np.array(losses))

    def _lone_pass(self, step: StepTokens, jitter: float = 0.0) -> Pass:
        """Its states are moved to the places that their tokens have in the batches."""
        own = self._runner.run(step, self._total, jitter)
        own = own._replace(gradient=self._summed(own.gradient))
        if own.states is None or own.state_gradients is None:
            return own
        states, gradients = np.zeros((2, self._size, own.states.shape[1]))
        computed = own.states.any(axis=1)
        states[step.places[computed]] = own.states[computed]
        np.add.at(gradients, step.places, own.state_gradients)
        return own._replace(states=states, state_gradients=gradients)

    @property
    def _size(self) -> int:
        return sum(own.sheet.size for own in self._decoded)

    def _explain(self, fetched: Any, given: Pass, alone: Pass, again: Pass) -> None:
        differs = f"the step's gradient is {self._error:.2g} from that of a cross-entropy over its documents"
        if not all(
            self._gathered(all(own.sheet.present(("labels", "shift_labels")) for own in self._decoded))
        ):
            raise NotJudged(f"the batches have no labels, and {differs}")
        if any(self._gathered(any(own.states is None for own in (given, alone, again)))):
            raise NotJudged(
                f"{differs}, but it runs the model in a way of its own, so the cause cannot be told"
            )
        evidence = self._evidence(given, alone, again)
        if (cause := causes.wrong_context(evidence)) is not None:
            repeated = _distance(self._trainers_pass(fetched).gradient, given.gradient)
            if cause.kind is causes.CONTEXT and repeated > (self._error or 0) / 3:
                raise NotJudged("the step gives another gradient each time, even with dropout off")
            self.notes.append("The denominator and the labels. Mend the above, and audit again.")
            return self._add(cause, *_HINTS)
        loss = float(np.mean(self._gathered(given.losses.sum())))
        cause = LossReading(evidence, loss, self._error or 0, self._rounding()).cause(self._with_labels_moved)
        hints = (
            (faults.CROSSING, faults.PADDING_TARGET, faults.FROM_PADDING)
            if cause.kind is causes.OVERTRAINED
            else ()
        )
        return self._add(cause, *hints)

    def _evidence(self, given: Pass, alone: Pass, again: Pass) -> Evidence:
        step, rank = self._step, self._trainer.args.process_index
        where = [
            np.stack(
                np.broadcast_arrays(
                    rank, number, *np.divmod(np.arange(own.sheet.size), max(own.sheet.width, 1))
                ),
                1,
            )
            for number, own in enumerate(self._decoded)
        ]
        documents, is_first = np.full(self._size, -1), np.zeros(self._size, bool)
        for span in step.spans():
            own = slice(span.start, span.stop)
            documents[step.places[own]] = step.documents[own] + sum(self._gathered_documents[:rank])
            is_first[step.places[own]] |= span.start == np.searchsorted(
                step.batches, step.batches[span.start]
            )
        weights = np.bincount(step.places, step.weights, self._size)
        losses = np.bincount(step.places, alone.losses * (step.weights != 0), self._size)
        passes = (given, alone, again)
        states, gradients = ([own[field] for own in passes] for field in (1, 2))
        mine = Evidence(
            np.concatenate(where),
            documents,
            is_first,
            weights,
            losses,
            np.array(states, float),
            np.array(gradients, float),
        )
        ranks = self._gathered(mine)
        joined = ([getattr(own, field.name) for own in ranks] for field in fields(Evidence))
        return Evidence(*(np.concatenate(arrays, axis=int(arrays[0].ndim == 3)) for arrays in joined))

    def _with_labels_moved(self, distance: int) -> Array:
        step = self._step
        is_inside = np.roll(step.documents, -distance) == step.documents
        moved = replace(step, targets=np.roll(step.tokens, -distance), weights=is_inside.astype(float))
        return np.concatenate(self._gathered(self._lone_pass(moved).state_gradients))

    def _add(self, cause: Cause, *hints: Kind) -> None:
        """Where the batches have a fault that would have this effect, that fault is the cause."""
        kind, extent = cause.kind, f"In a step of {counted(self._counts[0], 'batch', 'batches')}"
        finding = Finding(kind.name, kind.rule, kind.message, extent, cause.case, kind.harm)
        if self._add_faults(*hints):
            self._findings[-1].consequences.append(finding)
        else:
            self._findings.append(finding)

    def _add_faults(self, *wanted: Kind) -> bool:
        """Add the batches' first fault of one of these kinds, and say whether there was one."""
        found = [
            Finding(
                kind.name,
                kind.rule,
                fault.message,
                counted(fault.places, "place"),
                excerpt(decoded.sheet, fault.place, f"Batch {number}"),
                kind.harm,
            )
            for kind in wanted
            for number, decoded in enumerate(self._decoded)
            for fault in decoded.faults
            if fault.kind is kind
        ]
        first = [finding for own in self._gathered(found[:1]) for finding in own][:1]
        self._findings += first
        return bool(first)

    def _note_limits(self, weights: Array) -> None:
        trainer, documents = self._trainer, sum(len(own.offsets) - 1 for own in self._decoded)
        self._gathered_documents = self._gathered(documents)
        if len(weights) > 1 and len(set(weights.tolist())) == 1:
            self.notes.append("A mean of means: all micro-batches of this step have equally many targets.")
        if trainer.args.use_liger_kernel:
            self.notes.append("Liger's kernels, which the trainer applies only when training begins.")
        self.notes.append("Whether the batches hold the right data. Give the trainer's loader to audit.")
