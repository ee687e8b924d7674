"""Packed trees in a trainer have the loss and the gradient of their flat documents."""

import copy
import dataclasses
import tempfile

import datasets
import pytest
import torch
import trl
from hypothesis import example, given, settings
from hypothesis import strategies as st

from batchspec import data, fast, train
from batchspec.spec import OptionError
from tests.helpers import warnings_of
from tests.models import byte_tokenizer, llama, needs_newest
from tests.train.families import tiny
from tests.train.runs import assert_close, make, mean_loss, recording


def document(ids, prompt=1, group=0, **others):
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "prefix_group": group, **others}


TRUNK = list(range(10, 19))
FOREST = [
    document([*TRUNK, 1, 2], 9),
    document([*TRUNK, 1, 2], 4),  # A duplicate, with targets in the shared part.
    document(TRUNK[:6]),  # A prefix of the others.
    document([*TRUNK, 1, 3, 4], 10),
    *(document([*TRUNK[:7], answer, 5, 6, 7, 8, 9], 7) for answer in (20, 21, 22)),  # The tree passes a row.
    document([30, 31, 32, 33], group=1),
    document([40, 41, 42], group=1),  # A wrong group.
]
WEIGHTED_FOREST = [row | {"example_weight": number % 3 / 2} for number, row in enumerate(FOREST)]


def flat_step(model, rows, weighting="token"):
    model = copy.deepcopy(model)
    (loss := mean_loss(model, rows, weighting)).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return {"weights": model.state_dict(), "loss": loss.item(), "eval_loss": loss.item()}


def tree_step(model, rows, kind="Trainer", size=3, **options):
    """One step over all the rows, and the evaluation before it on the same. Also whether they came as trees."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": 1, "per_device_train_batch_size": size, "gradient_accumulation_steps": 3}
        trainer = make(kind, folder, rows, model, datasets.Dataset.from_list(rows), **settings)
        seen = recording(train.use_packing(trainer, 24, **options))
        eval_loss, loss = trainer.evaluate()["eval_loss"], trainer.train().training_loss
    return {"weights": model.state_dict(), "loss": loss, "eval_loss": eval_loss}, "tree_ids" in seen[0]


@st.composite
def forests(draw):
    """Each document begins with some of an earlier one."""
    rows = [document(TRUNK)]
    for _ in range(draw(st.integers(1, 8))):
        ids = draw(st.sampled_from(rows))["input_ids"][: draw(st.integers(2, 12))]
        ids += draw(st.lists(st.integers(1, 3), max_size=8))
        rows.append(document(ids, draw(st.integers(1, len(ids) - 1)), draw(st.integers(0, 1))))
    return rows


@settings(max_examples=max(12, settings().max_examples // 20))
@given(forests(), st.sampled_from([None, True]))
@example(FOREST, None)
def test_any_forest(rows, share):
    assert_close(tree_step(llama(), rows, share=share)[0], flat_step(llama(), rows))


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("weighting", ["token", "example"])
def test_with_weights(kind, weighting):
    result, as_trees = tree_step(llama(), WEIGHTED_FOREST, kind, weighting=weighting)
    assert as_trees
    assert_close(result, flat_step(llama(), WEIGHTED_FOREST, weighting))


@needs_newest
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_with_sliding_windows_and_recurrent_layers(family, settings):
    model = tiny(family, **settings)
    expected = flat_step(model, FOREST)
    result, as_trees = tree_step(model, FOREST)
    assert as_trees
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_a_routers_loss_leaves_the_padding_of_trees_out():
    def step(pad_token_id):
        model = tiny("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
        return tree_step(model, FOREST, pad_token_id=pad_token_id)

    assert_close(step(0), step(7))


@pytest.mark.parametrize(
    ("share", "grouped", "as_trees"),
    [(None, True, True), (False, True, False), (None, False, False), (True, False, True)],
)
def test_share_chooses_what_is_compared(tmp_path, share, grouped, as_trees):
    rows = FOREST if grouped else [{"input_ids": row["input_ids"]} for row in FOREST]
    trainer = train.use_packing(make("Trainer", tmp_path, rows, max_steps=1), 24, share=share)
    trainer.train()
    log = trainer.state.log_history[0]
    assert ("batchspec/dropped_shared_prompt" in log) == as_trees
    total = log["batchspec/tokens_out"] + log.get("batchspec/dropped_shared_prompt", 0)
    assert total == log["batchspec/tokens_in"] == sum(len(row["input_ids"]) for row in rows)


def test_what_rules_trees_out_is_trained_flat_unless_they_were_asked_for(tmp_path):
    assert tree_step(llama(), FOREST, attention="model")[1] is False
    with pytest.raises(OptionError, match="share=True does not go with attention='model'"):
        tree_step(llama(), FOREST, attention="model", share=True)

    def with_weights_of_attention():
        return make("Trainer", tmp_path, FOREST, llama(output_attentions=True, attn_implementation="eager"))

    notices = warnings_of(lambda: train.use_packing(with_weights_of_attention(), 24))
    assert any("cannot compute packed trees" in notice and "trains the same" in notice for notice in notices)
    with pytest.raises(OptionError, match="cannot compute packed trees.* Pass share=False"):
        train.use_packing(with_weights_of_attention(), 24, share=True)


@pytest.mark.parametrize("weights", [None, {"a": 1, "b": 1}])
def test_a_run_resumes_exactly(tmp_path, weights):
    def run(checkpoint=None):
        rows = [row | {"source": name} for name in "ab" for row in FOREST]
        settings = {"max_steps": 6, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 4}
        trainer = make("Trainer", tmp_path, rows, per_device_train_batch_size=1, **settings)
        seen = recording(train.use_packing(trainer, 24, weights=weights))
        trainer.train(checkpoint)
        assert "tree_ids" in seen[0]
        return trainer.model.state_dict()

    torch.testing.assert_close(run(), run(str(tmp_path / "checkpoint-4")), atol=0, rtol=0)


@pytest.mark.parametrize("prepare", [train.use_attention, train.use_sharing])
def test_in_a_loop_of_ones_own(prepare):
    store = fast.TokenStore.from_examples(FOREST)
    [step] = fast.Feed(store, fast.PackedSampler(store.trees(), 24, 8, micro_batches=2), fast.SFTCollator(0))
    with pytest.raises(ValueError, match="input_ids"):
        llama()(**step.batches[0])
    model = prepare(llama())
    loss = -sum(
        (train.target_log_probs(model, batch) * batch["loss_weights"]).sum() for batch in step.batches
    )
    assert_close(loss / step.weight, mean_loss(llama(), FOREST))


FORGETS_THOUGHTS = (
    "{% for message in messages %}<{{ message.role }}>"
    "{% if loop.last and message.reasoning_content %}({{ message.reasoning_content }}){% endif %}{{ message.content }}"
    "{% if message.role == 'assistant' %}<eos>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@needs_newest
def test_our_sft_trainer_trains_every_thought_of_a_chat_once(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = FORGETS_THOUGHTS
    turns = [
        turn
        for number in "123"
        for turn in (
            {"role": "user", "content": f"Question {number}?", "reasoning_content": None},
            {"role": "assistant", "content": f"A{number}", "reasoning_content": f"T{number}"},
        )
    ]
    settings = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "num_train_epochs": 1}
    config = trl.SFTConfig(tmp_path, packing=True, max_length=128, assistant_only_loss=True, **settings)
    chats = datasets.Dataset.from_list([{"messages": turns}])
    unpacked = dataclasses.replace(config, packing=False)
    [notice] = warnings_of(
        lambda: train.SFTTrainer(llama(), unpacked, None, chats, processing_class=tokenizer)
    )
    assert "With packing=True, what they share is computed once" in notice
    trainer = train.SFTTrainer(llama(), config, train_dataset=chats, processing_class=tokenizer)
    seen, flat = recording(trainer), fast.SFTCollator(0)(data.tokenize(chats, tokenizer).to_pylist())
    assert trainer.train().training_loss == pytest.approx(llama()(**flat).loss.item(), rel=1e-5)
    [batch] = seen
    trained = tokenizer.decode(batch["labels"][batch["labels"] != -100]).split("<eos>")
    assert sorted(trained) == ["", "(T1)A1", "(T2)A2", "(T3)A3"]
    assert (batch["tree_ids"] != tokenizer.pad_token_id).sum() < flat["attention_mask"].sum() * 0.7
