"""The Lightning guide, run as it is written."""

import json
import shutil
from typing import NamedTuple

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from batchspec.spec import OptionError
from tests.frameworks.runs import check_epochs, commands_of, labels_of_chats, make_folder, take_steps
from tests.frameworks.watch_lightning import watch
from tests.helpers import run_ranks

MIDDLE_OF_SECOND_EPOCH, END_OF_FIRST_EPOCH, END_OF_SECOND_EPOCH = 6, 4, 8

WITH_VALIDATION = """
from fit import LanguageModel, chats, fit

class Validated(LanguageModel):
    def val_dataloader(self):
        return chats(self.device)

    def validation_step(self, step):
        self.loss(step.batches[0], step)

fit(Validated(), chats, epochs=2)
"""


class Run(NamedTuple):
    steps: list
    gradient_norms: list
    weights: dict


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_folder(tmp_path, "lightning")


def finish(folder):
    """What has been trained in the folder, which is then ready for a new run."""
    run = Run(*take_steps(folder), torch.load(folder / "weights.pt"))
    (folder / "weights.pt").unlink()
    shutil.rmtree(folder / "checkpoints")
    return run


def watch_two_ranks(*runs):
    run_ranks(2, "tests.frameworks.watch_lightning", *(json.dumps(run, default=str) for run in runs))


def check_same(resumed, whole):
    assert resumed.steps == whole.steps
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def check_against_documents_alone(run, folder):
    """A plain model that sees one document at a time has the same gradients, and ends with the same weights."""
    model, labels = AutoModelForCausalLM.from_pretrained("my-model"), labels_of_chats(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for rows, norm in zip(run.steps, run.gradient_norms, strict=True):
        documents = [tuple(ids) for row in rows for ids in row]
        logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in documents])
        targets = torch.tensor([label for ids in documents for label in labels[ids][1:]])
        torch.nn.functional.cross_entropy(logits, targets).backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(gradients)), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("script", ["fit.py", "fit_accumulated.py"])
def test_each_epoch_trains_every_chat_once_and_apart(script, folder):
    watch(script)
    whole = finish(folder)
    assert len(whole.steps) == 12
    check_epochs(whole.steps, labels_of_chats(folder))
    check_against_documents_alone(whole, folder)


@pytest.mark.parametrize(
    "script", ["fit.py", "fit_accumulated.py", "fit_mixture.py", "fit_stream.py", "validated.py"]
)
def test_a_run_resumes_exactly_from_every_step(script, folder):
    (folder / "validated.py").write_text(WITH_VALIDATION)
    watch(script)
    whole = finish(folder)
    for stop in range(1, len(whole.steps)):
        watch(script, stop=stop)
        assert not (folder / "weights.pt").exists()
        watch(script)
        check_same(finish(folder), whole)


@pytest.mark.parametrize("stop", [MIDDLE_OF_SECOND_EPOCH, END_OF_FIRST_EPOCH])
@pytest.mark.parametrize("limit", [-1, 12])
def test_a_run_that_reached_max_steps_goes_on_exactly(stop, limit, folder):
    watch("fit.py")
    whole = finish(folder)
    watch("fit.py", stop)
    watch("fit.py", limit)
    check_same(finish(folder), whole)


@pytest.mark.parametrize(
    ("stop", "limits"),
    [
        (END_OF_FIRST_EPOCH, {}),
        (END_OF_SECOND_EPOCH, {}),
        (END_OF_SECOND_EPOCH, {"max_steps": 12, "max_epochs": -1}),
        (MIDDLE_OF_SECOND_EPOCH, {"max_steps": 12, "max_epochs": -1}),
    ],
)
def test_a_checkpoint_that_was_saved_by_epoch_resumes_exactly(stop, limits, folder):
    watch("fit.py")
    whole = finish(folder)
    watch("fit.py", stop, callbacks=ModelCheckpoint("checkpoints", save_last=True))
    watch("fit.py", callbacks=ModelCheckpoint("checkpoints", save_last=True), **limits)
    check_same(finish(folder), whole)


def test_two_ranks_resume_exactly_and_one_rank_can_go_on(folder, tmp_path_factory):
    (ranks, stopping), (_, resuming) = commands_of("lightning")
    assert (ranks, stopping) == (2, ["fit.py", str(MIDDLE_OF_SECOND_EPOCH)])
    unbroken, stopped, crashed = (make_folder(tmp_path_factory.mktemp("run"), "lightning") for _ in range(3))
    watch_two_ranks(
        (unbroken, 0, *resuming),
        (stopped, 0, *stopping),
        (crashed, END_OF_SECOND_EPOCH, *resuming),
        (folder, MIDDLE_OF_SECOND_EPOCH, "fit_accumulated.py"),
    )
    watch_two_ranks((stopped, 0, *resuming), (crashed, 0, *resuming))
    whole = finish(unbroken)
    check_epochs(whole.steps, labels_of_chats(folder))
    check_against_documents_alone(whole, folder)
    check_same(finish(stopped), whole)
    check_same(finish(crashed), whole)

    steps, norms = take_steps(folder)
    watch("fit_accumulated.py")
    rest = finish(folder)
    assert steps + rest.steps == whole.steps
    assert norms + rest.gradient_norms == pytest.approx(whole.gradient_norms, rel=1e-4)
    torch.testing.assert_close(rest.weights, whole.weights, rtol=0, atol=1e-5)


def test_a_mixture_ends_and_does_not_start_again(folder):
    watch("fit_mixture.py")
    assert len(take_steps(folder)[0]) == 5
    watch("fit_mixture.py")
    assert take_steps(folder)[0] == []
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(OptionError, match="epoch"):
        watch("fit_mixture.py", max_epochs=2)
    assert len(take_steps(folder)[0]) == 5
