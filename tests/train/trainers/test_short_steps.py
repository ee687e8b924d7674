"""At default settings, an epoch trains every target once, and a short step has the gradient of its documents."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from batchspec import data, train
from batchspec.spec import BatchSpecError
from tests.helpers import numbered, write_jsonl
from tests.models import llama
from tests.train.families import tiny
from tests.train.runs import WEIGHTED, assert_close, examples, make, one_step, recording, unpacked_step

KINDS = ["Trainer", "SFTTrainer"]
FEW = examples([12, 4, 9, 16])  # They fill three rows of 16.


def targets_of_an_epoch(path, batch_size, accumulation):
    """The labels that this rank trains on, from the file to the optimizer. None if the call is refused."""
    with tempfile.TemporaryDirectory() as folder:
        size = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        trainer = make("Trainer", folder, data.read(path), num_train_epochs=1, learning_rate=0.01, **size)
        try:
            train.use_packing(trainer, 12, attention="model")
        except BatchSpecError as error:
            assert error.rule == "STEP-10"
            return None
        seen = recording(trainer)
        steps = trainer.train().global_step
    assert len(seen) == steps * accumulation
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    return [label for batch in seen for label in batch["labels"][:, 1:].flatten().tolist() if label != -100]


def check_an_epoch(shapes, batch_size, accumulation):
    """`shapes` has each document's length and that of its prompt. Every rank of a process group calls it."""
    documents = numbered([length for length, _ in shapes])
    rows = [
        {"input_ids": ids, "completion_mask": [int(place >= prompt) for place in range(len(ids))]}
        for ids, (_, prompt) in zip(documents, shapes)
    ]
    with tempfile.TemporaryDirectory() as folder:
        trained = targets_of_an_epoch(write_jsonl(Path(folder, "rows.jsonl"), rows), batch_size, accumulation)
    cut, tokens = sum(max(0, length - 12) for length, _ in shapes), sum(length for length, _ in shapes)
    assert (trained is None) == (10 * cut > tokens)
    if trained is None:
        return
    if torch.distributed.is_initialized():
        of_ranks = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(of_ranks, trained)
        trained = [label for own in of_ranks for label in own]
    fitting = [token for ids, (_, prompt) in zip(documents, shapes) for token in ids[max(1, prompt) : 12]]
    assert sorted(trained) == fitting, json.dumps(shapes)


ANY_RUN = (
    st.lists(st.tuples(st.integers(1, 15), st.integers(0, 5)), min_size=1, max_size=19),
    st.integers(1, 4),
    st.integers(1, 3),
)


@settings(max_examples=max(25, settings().max_examples // 20))
@given(*ANY_RUN)
def test_an_epoch_trains_each_target_that_fits_once_or_the_call_is_refused(shapes, batch_size, accumulation):
    check_an_epoch(shapes, batch_size, accumulation)


@pytest.mark.parametrize(("drop_last", "steps", "tokens"), [(False, 2, 7560), (True, 1, 3840)])
def test_the_last_step_is_dropped_only_on_request(tmp_path, drop_last, steps, tokens):
    rows = [{"input_ids": [1] * 120}] * 63
    settings = {"gradient_accumulation_steps": 4, "num_train_epochs": 1, "dataloader_drop_last": drop_last}
    trainer = train.use_packing(make("Trainer", tmp_path, rows, learning_rate=0.01, **settings), 128)
    seen = recording(trainer)
    assert trainer.train().global_step == steps
    assert sum(int(batch["input_ids"].eq(1).sum()) for batch in seen) == tokens
    assert trainer.state.log_history[-1]["batchspec/tokens_out"] == tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [FEW, WEIGHTED[:4]], ids=["plain", "weighted"])
def test_a_short_step_has_the_loss_and_gradient_of_its_documents(tmp_path, kind, rows):
    assert_close(one_step(kind, tmp_path, 2, 4, data=rows), unpacked_step(rows))


def short_step(trainer):
    loss = train.use_packing(trainer, 16).train().training_loss
    return {"weights": trainer.model.state_dict(), "loss": loss, "eval_loss": trainer.evaluate()["eval_loss"]}


EMPTY_MICRO_BATCHES = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 5}


@pytest.mark.parametrize("kind", KINDS)
def test_also_where_the_model_gives_only_the_mean_of_each_micro_batch(tmp_path, kind):
    trainer = make(kind, tmp_path, FEW, **EMPTY_MICRO_BATCHES)
    trainer.model_accepts_loss_kwargs = False
    assert_close(short_step(trainer), unpacked_step(FEW))


def test_a_loss_of_the_users_own_never_divides_by_no_targets(tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs, is_target = model(**inputs), inputs["labels"][:, 1:] != -100
            loss = (outputs.logits[:, :-1].logsumexp(-1) * is_target).sum() / is_target.sum()
            return (loss, outputs) if return_outputs else loss

    trainer = make("Trainer", tmp_path, FEW, llama(), **EMPTY_MICRO_BATCHES)
    trainer.__class__ = Own
    assert all(weight.isfinite().all() for weight in short_step(trainer)["weights"].values())


@pytest.mark.parametrize("kind", KINDS)
def test_empty_micro_batches_add_nothing_to_a_routers_loss(tmp_path, kind):
    def gradient(pad_token_id):
        model = tiny("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
        trainer = make(kind, tmp_path, FEW, model, **EMPTY_MICRO_BATCHES)
        train.use_packing(trainer, 16, pad_token_id=pad_token_id).train()
        return trainer.model.state_dict()

    assert_close(gradient(0), gradient(7))
