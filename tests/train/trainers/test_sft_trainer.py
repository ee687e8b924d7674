"""Changing the import is the whole change."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

from batchspec import train
from batchspec.spec import InputError, MissingExtraError, OptionError
from tests.helpers import warnings_of
from tests.models import byte_tokenizer, llama, needs_newest, picture, vision_pair
from tests.train.runs import assert_close, recording

pytestmark = needs_newest
TURNS = [("Count to two.", "1 2"), ("Hi", "Hello there, you."), ("And?", "No"), ("Say more, please", "More.")]
TURNS += [("Go", "On and on, far past the bound of a row."), ("A question that fills the row alone?", "Yes")]
PAIRS = [{"prompt": ask, "completion": answer, "id": number} for number, (ask, answer) in enumerate(TURNS)]
CHATS = [
    {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]}
    for ask, answer in TURNS
]
COMMON = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
COMMON |= {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.5,
    "max_length": 24,
    "per_device_train_batch_size": 8,
}
LAYOUTS = {
    "padded": {},
    "keep_end": {"truncation_mode": "keep_end"},
    "uncut": {"max_length": None},
    "padding-free": {"padding_free": True},
    "bfd": {"packing": True},
    "bfd_split": {"packing": True, "packing_strategy": "bfd_split"},
    "flat rows": {"packing": True, "padding_free": True, "eval_packing": False},
}


def build(library, folder, rows=PAIRS, streamed=False, parts=None, **fields):
    dataset = datasets.Dataset.from_list(rows)
    parts = {"model": llama(), "processing_class": byte_tokenizer(), "eval_dataset": dataset} | (parts or {})
    return library.SFTTrainer(
        args=trl.SFTConfig(folder, **COMMON | fields),
        train_dataset=dataset.to_iterable_dataset() if streamed else dataset,
        **parts,
    )


def outcome(trainer):
    """One step over all the data: its targets, its loss and the weights after it, and the evaluation's loss."""
    seen = recording(trainer)
    loss = trainer.train().training_loss
    labels = torch.cat([batch["labels"][:, 1:].flatten() for batch in seen])
    weights = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    return {"targets": labels[labels != -100].sort().values, "loss": loss, "weights": weights}


def assert_equals_trl(folder, parts=dict, **fields):
    theirs, ours = (outcome(build(library, folder, parts=parts(), **fields)) for library in (trl, train))
    assert_close(ours, theirs)


@pytest.mark.parametrize("streamed", [False, True], ids=["data set", "stream"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_trains_as_trl_does(tmp_path, layout, streamed):
    assert_equals_trl(tmp_path, streamed=streamed, **LAYOUTS[layout])


@pytest.mark.parametrize("layout", ["padded", "bfd"])
def test_with_lora(tmp_path, layout):
    def parts():
        return {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)}

    assert_equals_trl(tmp_path, parts, **LAYOUTS[layout])


def test_without_packing_every_step_is_trls(tmp_path):
    fields = {"max_steps": 6, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert_equals_trl(tmp_path, **fields)


def test_wrapped_rows_hold_trls_tokens_and_keep_their_documents_apart(tmp_path):
    def rows(library):
        trainer = build(library, tmp_path, packing=True, packing_strategy="wrapped")
        [batch] = trainer.get_train_dataloader()
        pad = trainer.processing_class.pad_token_id
        return sorted(filter(None, (row[row != pad].tolist() for row in batch["input_ids"]))), batch

    (ours, batch), (theirs, _) = rows(train), rows(trl)
    assert ours == theirs
    assert len(batch["cu_seq_lens_q"]) > len(batch["input_ids"]) + 1


@pytest.mark.parametrize("layout", ["padded", "padding-free", "bfd"])
def test_the_configuration_stays_the_users_and_the_log_counts_the_cut(tmp_path, layout):
    trainer = build(train, tmp_path, logging_steps=1, **LAYOUTS[layout])
    assert isinstance(trainer, trl.SFTTrainer)
    assert (trainer.args.max_length, trainer.args.packing) == (24, layout == "bfd")
    held_out = datasets.Dataset.from_list(PAIRS)
    stock = build(trl, tmp_path).evaluate()["eval_loss"]
    assert (
        trainer.evaluate()["eval_loss"]
        == trainer.evaluate(held_out)["eval_loss"]
        == pytest.approx(stock, rel=1e-5)
    )
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["batchspec/tokens_in"] == sum(len(ask + answer) + 1 for ask, answer in TURNS)
    assert log["batchspec/dropped_truncated"] > 0


@pytest.mark.parametrize("streamed", [False, True], ids=["data set", "stream"])
@pytest.mark.parametrize("packing", [False, True])
def test_assistant_only_loss_needs_no_marks_in_the_template(tmp_path, packing, streamed):
    fields = {"assistant_only_loss": True, "packing": packing, "max_length": 64}
    unmarked = byte_tokenizer()
    unmarked.chat_template = unmarked.chat_template.replace("{% generation %}", "").replace(
        "{% endgeneration %}", ""
    )
    ours = build(train, tmp_path, CHATS, streamed, {"processing_class": unmarked}, **fields)
    assert_close(outcome(ours), outcome(build(trl, tmp_path, CHATS, streamed, **fields)))


@pytest.mark.parametrize("completion_only_loss", [None, False])
@pytest.mark.parametrize("in_two_parts", [False, True])
def test_chats_train_as_in_trl(tmp_path, in_two_parts, completion_only_loss):
    rows = [{"prompt": chat["messages"][:1], "completion": chat["messages"][1:]} for chat in CHATS]
    assert_equals_trl(
        tmp_path, rows=rows if in_two_parts else CHATS, completion_only_loss=completion_only_loss
    )


def test_an_answer_that_is_flagged_late_in_the_data_is_no_target(tmp_path):
    ask, answer = CHATS[0]["messages"]
    rows = [
        {"messages": [ask, answer | {"weight": int(number < 1100)}], "id": number} for number in range(1101)
    ]
    built = []
    assert warnings_of(lambda: built.append(build(train, tmp_path, rows, max_length=None))) == []
    assert [built[0].train_dataset[number]["labels"][-1] == -100 for number in (1099, 1100)] == [False, True]


def test_the_keywords_of_use_packing_mix_chats_by_source(tmp_path):
    rows = [chat | {"source": "ab"[number % 2]} for number, chat in enumerate(CHATS)]
    fields = {"assistant_only_loss": True, "packing": True, "max_length": 64, "logging_steps": 1}
    trainer = build(train, tmp_path, rows, parts={"weights": {"a": 1, "b": 1}}, **fields)
    trainer.train()
    assert min(trainer.state.log_history[0][f"batchspec/tokens/{name}"] for name in "ab") > 0
    assert {"eval_a_loss", "eval_b_loss"} <= trainer.evaluate().keys()


@pytest.mark.parametrize("packing", [False, True])
def test_images(tmp_path, packing):
    rows = [
        {"prompt": chat["messages"][:1], "completion": chat["messages"][1:], "images": [picture(number)]}
        for number, chat in enumerate(CHATS)
    ]

    def loss(library, **fields):
        processor, model, _ = vision_pair("llava")
        parts = {"model": model, "processing_class": processor}
        return build(library, tmp_path, rows, parts=parts, max_length=128, **fields).train().training_loss

    assert loss(train, packing=packing) == pytest.approx(loss(trl), rel=1e-4)


def test_a_large_cut_must_be_chosen(tmp_path):
    def trainer(**fields):
        dataset = datasets.Dataset.from_dict({"text": ["a" * 2000]})
        args = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], **fields)
        return train.SFTTrainer(llama(), args, train_dataset=dataset, processing_class=byte_tokenizer())

    with pytest.raises(OptionError, match="default max_length would lose 977 of 2,001.* max_length=1024"):
        trainer()
    assert warnings_of(lambda: trainer(max_length=1024)) == []
    assert "cut 977 tokens" in warnings_of(lambda: trainer(packing=True))[0]


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"packing": True, "max_length": None}, OptionError, "needs a max_length"),
        ({"parts": {"balanced": True}}, OptionError, "balanced can apply only to packed rows"),
        ({"rows": [{"text": "a"}], "assistant_only_loss": True}, InputError, "needs chats"),
        (
            {"packing": True, "auto_find_batch_size": True, "dataloader_in_order": False},
            OptionError,
            "apply 2 of",
        ),
    ],
)
def test_refusals(tmp_path, fields, error, words):
    with pytest.raises(error, match=words):
        build(train, tmp_path, **fields)


def test_a_collator_that_the_user_passed_is_judged(tmp_path):
    masking = transformers.DataCollatorForLanguageModeling(byte_tokenizer(mask_token="<mask>"))
    with pytest.raises(OptionError, match="mlm=True"):
        build(train, tmp_path, parts={"data_collator": masking})


def test_a_source_may_be_a_number(tmp_path):
    trainer = build(train, tmp_path, [chat | {"source": 0} for chat in CHATS])
    assert set(trainer.train_dataset["source"]) == {"0"}


def test_a_trl_that_prepares_data_otherwise_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(trl.SFTTrainer, "_prepare_dataset")
    with pytest.raises(MissingExtraError, match="no trl.SFTTrainer._prepare_dataset.* 1.9 to 1.20 work"):
        build(train, tmp_path)
