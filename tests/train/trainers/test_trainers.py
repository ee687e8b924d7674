import datasets
import pytest
import torch
import trl

from batchspec import fast, train
from batchspec.spec import InputError, OptionError
from batchspec.train.model.loading import load_model
from tests.models import byte_tokenizer, llama
from tests.train.runs import assert_close, examples, make, one_step, unpacked_step

KINDS = ["Trainer", "SFTTrainer"]


@pytest.fixture(scope="module")
def unpacked():
    return unpacked_step(examples())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "accumulation", "eval_packing"), [(8, 1, None), (2, 4, False)])
def test_loss_gradients_and_evaluation_equal_the_unpacked(
    tmp_path, unpacked, kind, rows, accumulation, eval_packing
):
    assert_close(one_step(kind, tmp_path, rows, accumulation, eval_packing), unpacked)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["padded", "padding-free", "packed before"])
def test_a_collator(tmp_path, unpacked, kind, layout):
    rows = (
        list(fast.pack_dataset(datasets.Dataset.from_list(examples()), 16))
        if layout == "packed before"
        else None
    )
    trainer = make(
        kind, tmp_path, rows, max_steps=1, per_device_train_batch_size=15, per_device_eval_batch_size=2
    )
    train.use_collator(
        trainer, fast.SFTCollator(0, padding_free=layout == "padding-free"), eval_packing=kind == "Trainer"
    )
    loss = trainer.train().training_loss
    assert_close(
        {"weights": trainer.model.state_dict(), "loss": loss, "eval_loss": trainer.evaluate()["eval_loss"]},
        unpacked,
    )
    assert trainer.state.log_history[0]["batchspec/tokens_out"] == 128


def test_the_ledger_is_logged_and_epochs_differ(tmp_path):
    trainer = make("Trainer", tmp_path, max_steps=1, per_device_train_batch_size=2)
    train.use_packing(trainer, 7, overlong="cut", untrainable="drop").train()
    logged = trainer.state.log_history[0]
    assert logged["batchspec/untrainable"] == 2
    assert (
        logged["batchspec/tokens_in"]
        == 128
        == sum(n for key, n in logged.items() if "dropped" in key or "tokens_out" in key)
    )
    loader, firsts = trainer.get_train_dataloader(), []
    for epoch in (0, 1):
        loader.set_epoch(epoch)
        firsts.append([batch["input_ids"].tolist() for batch in loader])
    assert firsts[0] != firsts[1]


def test_a_mask_that_sft_was_told_to_ignore_stays_ignored(tmp_path):
    rows = [{"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}]
    trainer = train.use_packing(
        make("SFTTrainer", tmp_path, rows, completion_only_loss=False, per_device_train_batch_size=1), 4
    )
    assert next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [[-100, 2, 3]]


def dpo(folder, **settings):
    rows = [{"prompt": "Say " * n, "chosen": "yes, gladly", "rejected": "no" * n} for n in (1, 2, 3, 4)]
    common = {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "max_steps": 2,
        "save_strategy": "no",
        "learning_rate": 1e-2,
    }
    args = trl.DPOConfig(folder, per_device_train_batch_size=2, **{**common, **settings})
    data = datasets.Dataset.from_list(rows)
    return trl.DPOTrainer(
        llama(), llama(1), args, train_dataset=data, eval_dataset=data, processing_class=byte_tokenizer()
    )


def test_dpo_trains_as_it_does_with_its_own_collator(tmp_path):
    theirs, ours = dpo(tmp_path, max_length=20), dpo(tmp_path, max_length=None)
    train.use_collator(ours, fast.PreferenceCollator(ours.processing_class.pad_token_id, max_length=20))
    assert ours.train().training_loss == theirs.train().training_loss
    assert ours.evaluate()["eval_loss"] == theirs.evaluate()["eval_loss"]
    assert ours.state.log_history[-2]["batchspec/dropped_truncated"] > 0


def test_other_refusals(tmp_path):
    leaky = make("Trainer", tmp_path, model=load_model("bloom", tiny=True))
    with pytest.raises(OptionError, match="padded batches"):
        train.use_packing(leaky, 16)
    with pytest.raises(OptionError, match="padded batches"):
        train.use_collator(leaky, fast.SFTCollator(0, padding_free=True))
    assert (
        train.use_decomposition(leaky, 16, min_length=2, max_length=8, divide_prompts=True).evaluate()[
            "eval_loss"
        ]
        > 0
    )
    with pytest.raises(OptionError, match="already"):
        train.use_packing(leaky, 16)
    with pytest.raises(InputError, match="packed already"):
        train.use_packing(make("Trainer", tmp_path, [{"input_ids": [1], "seq_lengths": [1]}]), 16)
    with pytest.raises(InputError, match="tokenize"):
        train.use_packing(make("Trainer", tmp_path, [{"text": "a"}]), 16)
    with pytest.raises(OptionError, match="padded pairs"):
        train.use_collator(dpo(tmp_path, max_length=None), fast.SFTCollator(0))
    bare = make("Trainer", tmp_path, model=llama(eos_token_id=None))
    bare.processing_class = None
    with pytest.raises(OptionError, match="Pass pad_token_id"):
        train.use_packing(bare, 16)


def test_decomposition_refuses_ranks_that_are_not_the_trainers(tmp_path):
    for name in ("rank", "world_size", "micro_batches"):
        with pytest.raises(OptionError, match=f"{name}=2 is not the trainer's"):
            train.use_decomposition(make("Trainer", tmp_path), 16, min_length=2, max_length=8, **{name: 2})


class Indexed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def stream(rows):
    return datasets.IterableDataset.from_generator(lambda: iter(rows))


@pytest.mark.parametrize(
    "container", [datasets.Dataset.from_list, fast.TokenStore.from_examples, list, Indexed, stream]
)
def test_packed_rows_in_any_container_need_a_model_that_isolates(tmp_path, container):
    leaky = make("Trainer", tmp_path, model=load_model("bloom", tiny=True))
    leaky.train_dataset = container([{"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}])
    with pytest.raises(OptionError, match="padded batches"):
        train.use_collator(leaky, fast.SFTCollator(0))
    leaky.train_dataset = container([{"input_ids": [1, 2, 3, 4]}])
    assert train.use_collator(leaky, fast.SFTCollator(0)) is leaky
