"""Every setting, column and collator of a trainer is applied, named or refused."""

import copy
import dataclasses

import accelerate
import datasets
import pytest
import torch
import transformers
import trl

from batchspec import fast, train
from batchspec.spec import InputError, MissingExtraError, OptionError
from batchspec.train.trainers import settings
from tests.helpers import warnings_of
from tests.models import byte_tokenizer, llama
from tests.train.families import tiny
from tests.train.runs import examples, make

X = -100
KINDS = ["Trainer", "SFTTrainer"]
ONE_ROW = {"per_device_train_batch_size": 1}
CALLS = {
    "packing": lambda trainer: train.use_packing(trainer, 16),
    "decomposition": lambda trainer: train.use_decomposition(trainer, 4, min_length=2, max_length=4),
    "collator": lambda trainer: train.use_collator(trainer, fast.SFTCollator(0, padding_free=True)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))


def assert_refused_and_unchanged(trainer, call, error, message):
    def state():
        return type(trainer), dict(vars(trainer)), trainer.model.config._attn_implementation

    before, arguments = state(), copy.deepcopy(trainer.args.to_dict())
    with pytest.raises(error, match=message):
        call(trainer)
    assert (state(), trainer.args.to_dict()) == (before, arguments)


@pytest.mark.parametrize(
    "config", [transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, trl.RewardConfig]
)
def test_every_field_of_the_installed_configurations_is_classified(config):
    assert {field.name for field in dataclasses.fields(config) if field.init} - settings.CLASSIFIED == set()


def test_no_field_is_classified_twice():
    tables = [settings.UNRELATED, settings.RULES, *settings.APPLIED.values()]
    assert sum(map(len, tables)) == len(settings.CLASSIFIED)


def test_a_field_that_nobody_has_classified_is_named_when_it_is_set(tmp_path):
    @dataclasses.dataclass
    class Later(transformers.TrainingArguments):
        mask_digits: bool = False

    def notices(**fields):
        args = Later(tmp_path, use_cpu=True, report_to=[], **fields)
        trainer = transformers.Trainer(llama(), args, train_dataset=examples())
        return warnings_of(lambda: train.use_packing(trainer, 16))

    assert notices() == []
    assert ["mask_digits" in notice for notice in notices(mask_digits=True)] == [True]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"packing": True, "max_length": 16}, "packing=False"),
        ({"max_length": 16}, "max_length=None"),
        ({"padding_free": True}, "padding_free"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"train_sampling_strategy": "group_by_length"}, "train_sampling_strategy"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
    ],
)
def test_a_refusal_names_the_setting_and_changes_nothing(tmp_path, fields, message):
    assert_refused_and_unchanged(
        make("SFTTrainer", tmp_path, **fields), CALLS["packing"], OptionError, message
    )


@every_call
@pytest.mark.parametrize("size", ["cp_size", "sp_size"])
def test_rows_that_would_be_divided_among_ranks_are_refused(tmp_path, call, size):
    trainer = make("Trainer", tmp_path)
    trainer.args.parallelism_config = accelerate.ParallelismConfig()
    setattr(trainer.args.parallelism_config, size, 2)
    assert_refused_and_unchanged(trainer, call, OptionError, size)


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer: train.use_packing(trainer, 4),
        lambda trainer: train.use_collator(trainer, fast.SFTCollator(0, max_length=4)),
    ],
)
def test_the_configurations_truncation_mode_is_applied(tmp_path, call):
    trainer = make(
        "SFTTrainer", tmp_path, [{"input_ids": [1, 2, 3, 4, 5, 6]}], truncation_mode="keep_end", **ONE_ROW
    )
    assert first_batch(call(trainer))["input_ids"].tolist() == [[3, 4, 5, 6]]


@pytest.mark.parametrize("name", ["packing", "collator"])
def test_the_configurations_padding_is_applied(tmp_path, name):
    trainer = make("SFTTrainer", tmp_path, [{"input_ids": [1, 2, 3]}], pad_to_multiple_of=16, **ONE_ROW)
    assert first_batch(CALLS[name](trainer))["input_ids"].shape == (1, 16)


def test_padding_that_would_pass_the_bound_is_named(tmp_path):
    trainer = make("SFTTrainer", tmp_path, pad_to_multiple_of=16, **ONE_ROW)
    [notice] = warnings_of(lambda: train.use_packing(trainer, 20))
    assert "pad_to_multiple_of=16 is not applied" in notice


def test_a_later_change_is_not_ignored(tmp_path):
    trainer = train.use_packing(make("Trainer", tmp_path), 16)
    trainer.args.per_device_train_batch_size = 2
    with pytest.raises(OptionError, match="per_device_train_batch_size was changed"):
        trainer.train()


def test_a_sampler_of_the_users_own_is_refused_and_one_for_evaluation_is_named(tmp_path):
    trainer = make("Trainer", tmp_path)
    trainer._get_train_sampler = lambda *arguments: None
    assert_refused_and_unchanged(trainer, CALLS["packing"], OptionError, "_get_train_sampler would no longer")
    trainer = make("Trainer", tmp_path)
    trainer._get_eval_sampler = lambda *arguments: None
    [notice] = warnings_of(lambda: train.use_packing(trainer, 16))
    assert "_get_eval_sampler is no longer called" in notice


def test_one_error_lists_every_setting_that_must_change(tmp_path):
    fields = {"packing": True, "max_length": 16, "padding_free": True, "auto_find_batch_size": True}
    with pytest.raises(OptionError, match="cannot apply 4 of") as refusal:
        train.use_packing(make("SFTTrainer", tmp_path, **fields), 16)
    assert all(name in str(refusal.value) for name in fields)
    assert "batchspec.train.SFTTrainer" in refusal.value.__notes__[0]


def test_the_configurations_strategy_is_applied(tmp_path):
    def trainer():
        return make("SFTTrainer", tmp_path, [{"input_ids": [1, 2, 3, 4, 5, 6]}], packing_strategy="bfd_split")

    assert first_batch(train.use_packing(trainer(), 4))["input_ids"].eq(6).any()
    with pytest.raises(OptionError, match="strategy='tight' is not the trainer's own, 'bfd_split'"):
        train.use_packing(trainer(), 4, strategy="tight")


def test_a_collator_applies_the_multiple_that_trl_sets_on_some_gpus(tmp_path):
    trainer = make("SFTTrainer", tmp_path, pad_to_multiple_of=128)
    assert first_batch(train.use_collator(trainer, fast.SFTCollator(0)))["input_ids"].shape[1] == 128


def test_an_option_of_a_collator_that_is_replaced_is_kept_or_refused(tmp_path):
    trainer = make("Trainer", tmp_path, parts={"data_collator": fast.SFTCollator(0, max_length=8)})
    assert_refused_and_unchanged(trainer, CALLS["packing"], OptionError, "max_length=8 .* would be lost")


def only_pads(rows):
    ids = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": ids, "labels": ids.clone()}


def masks_two(rows):
    batch = only_pads(rows)
    batch["labels"][:, :2] = X
    return batch


def adds_a_key(rows):
    return only_pads(rows) | {"teacher_scores": torch.zeros(len(rows))}


@every_call
@pytest.mark.parametrize("kind", KINDS)
def test_the_users_own_collator_is_refused_or_named(tmp_path, kind, call):
    def trainer(collator):
        rows = [{"input_ids": [1, 2, 3, 4]}]
        size = {} if call is CALLS["decomposition"] else ONE_ROW
        return make(kind, tmp_path, rows, parts={"data_collator": collator}, **size)

    assert_refused_and_unchanged(trainer(masks_two), call, OptionError, "masks_two.* would be lost")
    assert_refused_and_unchanged(trainer(adds_a_key), call, OptionError, "adds 'teacher_scores'")
    [notice] = warnings_of(lambda: call(trainer(only_pads)))
    assert "only_pads" in notice


def test_masked_language_modelling_is_refused(tmp_path):
    collator = transformers.DataCollatorForLanguageModeling(byte_tokenizer(mask_token="<mask>"))
    with pytest.raises(OptionError, match="mlm=True"):
        train.use_packing(make("Trainer", tmp_path, parts={"data_collator": collator}), 16)


@every_call
@pytest.mark.parametrize("kind", KINDS)
def test_only_a_column_whose_loss_would_change_the_training_is_refused(tmp_path, kind, call):
    def trainer(**column):
        size = {} if call is CALLS["decomposition"] else ONE_ROW
        return make(kind, tmp_path, [{"input_ids": [1, 2, 3, 4], **column}], **size)

    harmless = {"id": "a7", "token_type_ids": [0] * 4, "position_ids": [0, 1, 2, 3], "weight": 1.0}
    assert warnings_of(lambda: call(trainer(**harmless))) == []
    for column, message in (
        ({"loss_mask": [0, 0, 0, 1]}, "'loss_mask' seems to say which tokens are targets"),
        ({"position_ids": [0, 1, 0, 1]}, "'position_ids' would be lost"),
        ({"sample_weight": 0.5}, "rename it to 'example_weight'"),
    ):
        assert_refused_and_unchanged(trainer(**column), call, InputError, message)


@every_call
def test_a_mask_is_found_at_the_call_however_late_it_bites(tmp_path, call):
    rows = [{"input_ids": [1, 2, 3, 4], "loss_mask": [int(number < 199), 1, 1, 1]} for number in range(200)]
    assert_refused_and_unchanged(make("Trainer", tmp_path, rows), call, InputError, "'loss_mask'")


def test_a_column_that_the_model_would_have_got_is_refused(tmp_path):
    trainer = make("Trainer", tmp_path, [{"input_ids": [1, 2], "token_type_ids": [0, 1]}], tiny("gpt2"))
    assert_refused_and_unchanged(trainer, CALLS["packing"], InputError, "'token_type_ids' would be lost")


def test_a_column_of_a_stream_is_refused_when_it_is_first_seen(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}

    trainer = CALLS["collator"](make("Trainer", tmp_path, Stream(), max_steps=1))
    with pytest.raises(InputError, match="'loss_mask'"):
        first_batch(trainer)


def test_a_transform_and_a_format_decide_what_a_data_set_holds(tmp_path):
    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3]], "labels": [[X, X], [X]]})
    shifted = dataset.with_transform(lambda rows: {"input_ids": [[9, *ids] for ids in rows["input_ids"]]})
    without_labels = dataset.with_format(None, columns=["input_ids"])
    for view, ids in ((shifted, [9, 1, 2, 9, 3]), (without_labels, [1, 2, 3])):
        assert list(fast.TokenStore.from_arrow(view)) == list(view)
        [row] = fast.pack_dataset(view, 8)
        assert (row["input_ids"], "labels" in row) == (ids, False)
        trainer = train.use_packing(make("Trainer", tmp_path, view, **ONE_ROW), 8)
        assert first_batch(trainer)["input_ids"].tolist() == [ids]


def test_what_packing_cuts_is_counted_and_named(tmp_path):
    rows = [
        {"input_ids": list(range(1, 13)), "labels": [X] * 8 + [9, 10, 11, 12]},
        {"input_ids": [1, 2], "labels": [1, 2]},
    ]
    trainer = make("Trainer", tmp_path, rows, max_steps=1, per_device_train_batch_size=2)
    assert_refused_and_unchanged(
        trainer, lambda trainer: train.use_packing(trainer, 4), OptionError, "would cut 8 of 14.*bfd_split"
    )
    notices = " ".join(warnings_of(lambda: train.use_packing(trainer, 4, overlong="cut").train()))
    assert "cut 8 tokens" in notices
    assert trainer.state.log_history[0]["batchspec/untrainable"] == 1


def test_a_pair_with_a_side_that_has_no_target_is_untrainable(backend):
    collator = backend.PreferenceCollator(0, max_length=3, truncation_mode="keep_end", align_prompts=True)
    collator([{"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [5, 6, 7, 8]}])
    assert collator.ledger.untrainable == 1


@pytest.mark.parametrize("library", [transformers, accelerate, datasets, trl])
def test_a_library_below_its_lowest_version_is_refused_at_the_call(tmp_path, monkeypatch, library):
    trainer = make("SFTTrainer", tmp_path)
    monkeypatch.setattr(f"{library.__name__}.__version__", "0.24.0")
    assert_refused_and_unchanged(
        trainer, CALLS["packing"], MissingExtraError, f"needs {library.__name__} .* or later"
    )


@pytest.mark.parametrize(
    ("owner", "name", "versions"),
    [
        (transformers.Trainer, "_init_training_state", "transformers .* 5.5 to 5.27"),
        (accelerate.data_loader, "IterableDatasetShard", "accelerate .* 1.11 to 1.16"),
    ],
)
def test_a_release_that_lacks_a_name_is_refused_at_the_call(tmp_path, monkeypatch, owner, name, versions):
    trainer = make("Trainer", tmp_path)
    monkeypatch.delattr(owner, name)
    assert_refused_and_unchanged(trainer, CALLS["packing"], MissingExtraError, versions)
