"""The torchtitan guide, run as it is written."""

import importlib
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch

from batchspec.spec import OptionError
from tests.frameworks.runs import (
    check_epochs,
    commands_of,
    documents_in,
    labels_of_chats,
    make_folder,
    take_steps,
)
from tests.frameworks.watch_torchtitan import watch
from tests.helpers import run_ranks

(RANKS, TRAINING), (_, GOING_BACK) = commands_of("torchtitan")
CHATS = TRAINING[1:]
MIXTURE = ["torchtitan.train", "--module", "mixed_recipes", "--config", "mixture"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A reader's folder, in a process that is the only rank."""
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in {**address, "RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}.items():
        monkeypatch.setenv(name, str(value))
    yield make_folder(tmp_path, "torchtitan")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def take_weights(folder):
    weights = torch.load(folder / "weights.pt")
    (folder / "weights.pt").unlink()
    return weights


def watch_ranks(*arguments, stop=0):
    run_ranks(RANKS, "tests.frameworks.watch_torchtitan", stop, *arguments)


def test_one_rank_resumes_exactly_from_the_end_and_the_middle_of_an_epoch(folder):
    watch(*CHATS)
    (steps, _), weights = take_steps(folder), take_weights(folder)
    assert len(steps) == 10
    check_epochs(steps, labels_of_chats(folder))

    shutil.rmtree(folder / "outputs")
    for start, stop in [(0, 4), (4, 6), (6, 10)]:
        watch(*CHATS, stop=stop)
        assert take_steps(folder)[0] == steps[start:stop]
    torch.testing.assert_close(take_weights(folder), weights, rtol=0, atol=0)


def test_two_ranks_resume_exactly_and_one_rank_gets_their_rows(folder):
    watch_ranks(*TRAINING)
    (steps, norms), weights = take_steps(folder), take_weights(folder)
    check_epochs(steps, labels_of_chats(folder))

    watch_ranks(*GOING_BACK)
    assert take_steps(folder)[0] == steps[6:]
    torch.testing.assert_close(take_weights(folder), weights, rtol=0, atol=0)

    watch(*CHATS, "--checkpoint.load_step", 6, stop=8)
    later_steps, later_norms = take_steps(folder)
    assert later_steps == steps[6:8]
    assert later_norms == pytest.approx(norms[6:8], rel=0.01)


def test_the_model_keeps_the_documents_apart_and_has_their_targets(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    config = importlib.import_module("recipes").chats()
    model = config.model_spec.model.build()
    model.init_weights()
    loader = config.dataloader.build(
        dp_rank=0,
        dp_world_size=1,
        tokenizer=SimpleNamespace(tokenizer_path="my-model"),
        seq_len=256,
        local_batch_size=4,
        snapshot_every_n_steps=None,
    )
    inputs, labels = next(iter(loader))
    documents = [tuple(ids) for row in documents_in(inputs["input"], inputs["positions"]) for ids in row]
    assert len(documents) > len(labels)

    def losses(ids, positions, labels):
        logits = model(ids, positions=positions, attention_masks=model.get_attention_masks(positions))
        return torch.nn.functional.cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="none")

    chats = labels_of_chats(folder)
    alone = [
        losses(torch.tensor([ids[:-1]]), torch.arange(len(ids) - 1)[None], torch.tensor([chats[ids][1:]]))
        for ids in documents
    ]
    torch.testing.assert_close(losses(inputs["input"], inputs["positions"], labels), torch.cat(alone))


def test_a_mixture_ends_and_does_not_start_again(folder):
    watch(*MIXTURE)
    steps, weights = take_steps(folder)[0], take_weights(folder)
    assert len(steps) == 5
    watch(*MIXTURE, "--checkpoint.load_step", 4)
    assert take_steps(folder)[0] == steps[4:]
    torch.testing.assert_close(take_weights(folder), weights, rtol=0, atol=0)
    with pytest.raises(OptionError, match="epoch"):
        watch(*MIXTURE, "--training.steps", 6)
    assert take_steps(folder)[0] == []


def test_a_checkpoint_inside_a_step_is_refused(folder):
    with pytest.raises(ValueError, match="rows_per_step"):
        watch(*CHATS, "--training.global_batch_size", 3)
