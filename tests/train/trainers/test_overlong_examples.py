"""Long examples in a trainer: cuts are named, and dropping them is training and evaluating without them."""

import datasets
import pytest
import transformers

from batchspec import fast, train
from batchspec.spec import InputError, OptionError, UntrainableError
from tests.helpers import warnings_of
from tests.models import needs_newest, picture, vision_pair
from tests.train.runs import HELD_OUT, assert_close, examples, make, unpacked_step

LONG = examples([40, 17], seed=2)  # The cut would leave the first with no target.


def with_long(rows):
    return datasets.Dataset.from_list([LONG[0], *rows, LONG[1]])


@pytest.mark.parametrize(
    ("kind", "untrainable", "eval_packing", "metrics"),
    [
        ("Trainer", "keep", None, False),
        ("SFTTrainer", "error", False, False),
        ("Trainer", "drop", None, True),
    ],
)
def test_dropping_equals_a_run_without_them(tmp_path, kind, untrainable, eval_packing, metrics):
    parts = {"compute_metrics": lambda seen: {"examples": len(seen.label_ids)}} if metrics else None
    trainer = make(
        kind, tmp_path, with_long(examples()), held_out=with_long(HELD_OUT), parts=parts, max_steps=1
    )
    options = {"overlong": "drop", "untrainable": untrainable, "eval_packing": eval_packing}
    notices = warnings_of(lambda: train.use_packing(trainer, 16, **options))
    evaluation, training = sorted(notice for notice in notices if notice.startswith("PACK-18"))
    assert "dropped 2 of 17 documents" in training
    assert "2 of 9 examples, with 57 tokens" in evaluation

    loss, results = trainer.train().training_loss, {}
    assert warnings_of(lambda: results.update(trainer.evaluate())) == []
    actual = {"weights": trainer.model.state_dict(), "loss": loss, "eval_loss": results["eval_loss"]}
    assert_close(actual, unpacked_step(examples()))
    assert results.get("eval_examples") == (len(HELD_OUT) if metrics else None)
    logged = trainer.state.log_history[0]
    assert [key for key in logged if "dropped" in key] == ["batchspec/dropped_overlong"]
    assert (logged["batchspec/dropped_overlong"], logged["batchspec/untrainable"]) == (57, 0)


def test_an_error_comes_at_the_call_and_leaves_the_trainer_as_it_was(tmp_path):
    for where, trainer in (
        ("training", make("Trainer", tmp_path, with_long(examples()))),
        ("evaluation", make("Trainer", tmp_path, held_out=with_long(HELD_OUT))),
    ):
        with pytest.raises(InputError, match=f"document 0 has 40 tokens.* first of 2 .* the {where} set"):
            train.use_packing(trainer, 16, overlong="error", untrainable="drop")
        assert type(trainer) is transformers.Trainer


def test_sets_that_come_after_the_call(tmp_path):
    trainer = train.use_packing(make("Trainer", tmp_path), 16, overlong="drop")
    [notice] = warnings_of(lambda: trainer.evaluate(with_long(HELD_OUT)))
    assert "evaluation leaves out 2 of 9" in notice
    with pytest.raises(InputError, match="none is left"):
        trainer.evaluate(with_long([]))
    with pytest.raises(InputError, match="predict .* cannot drop the 2"):
        trainer.predict(with_long(HELD_OUT))
    assert len(trainer.predict(trainer.eval_dataset).label_ids) == len(HELD_OUT)


def test_an_untrainable_example_keeps_its_number(tmp_path):
    rows = with_long([{"input_ids": [1, 2], "labels": [-100, -100]}])
    with pytest.raises(UntrainableError, match="example 1 is"):
        train.use_packing(make("Trainer", tmp_path, rows), 16, overlong="drop", untrainable="error")


def test_what_does_not_go_with_it(tmp_path):
    with pytest.raises(OptionError, match="overlong does not go with Dataset Decomposition"):
        train.use_decomposition(make("Trainer", tmp_path), 16, min_length=2, max_length=8, overlong="drop")
    trainer = make("SFTTrainer", tmp_path)
    trainer.args.truncation_mode = "keep_end"
    with pytest.raises(OptionError, match="keep_end"):
        train.use_packing(trainer, 16, overlong="drop")


@needs_newest
def test_examples_with_images(tmp_path):
    processor, model, marker = vision_pair("llava")
    long, *short = (
        {"images": [picture(number)], "prompt": f"{marker}What?", "completion": answer}
        for number, answer in enumerate(["Noise. " * 20, "Noise", "Dots"])
    )
    expected = model(**fast.VisionSFTCollator(processor)(short)).loss.item()
    args = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, max_steps=1, use_cpu=True, report_to=[], save_strategy="no"
    )
    rows = [long, *short]
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, eval_dataset=rows, processing_class=processor
    )
    with pytest.raises(InputError, match="document 0 has .* the training set"):
        train.use_packing(trainer, 64, overlong="error")
    train.use_packing(trainer, 64, overlong="drop")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
    assert [key for key in trainer.state.log_history[-1] if "dropped" in key] == [
        "batchspec/dropped_overlong"
    ]


@pytest.mark.parametrize("eval_packing", [True, False])
def test_cuts_in_evaluation_are_named(tmp_path, eval_packing):
    trainer = make("Trainer", tmp_path, held_out=with_long(HELD_OUT))
    [notice] = warnings_of(lambda: train.use_packing(trainer, 16, eval_packing=eval_packing))
    assert "evaluation cuts 25 tokens from 2 of 9 examples" in notice
    assert not [notice for notice in warnings_of(trainer.evaluate) if "PACK-5" in notice]
    notices = warnings_of(lambda: trainer.predict(with_long([])))
    assert "prediction cuts 25 tokens from 2 of 2 examples" in notices[0]


@pytest.mark.parametrize("metrics", [False, True])
def test_a_collators_cuts_in_evaluation_are_named_once(tmp_path, metrics):
    parts = {"compute_metrics": lambda seen: {}} if metrics else None
    trainer = make("Trainer", tmp_path, held_out=with_long(HELD_OUT), parts=parts)
    collator = fast.SFTCollator(0, max_length=16)
    train.use_collator(trainer, collator)
    assert any(
        "cut 25 of 113 tokens so far in evaluation" in notice for notice in warnings_of(trainer.evaluate)
    )
    assert not any("TRUNC-1" in notice for notice in warnings_of(trainer.evaluate))
    assert collator.ledger.tokens_in == 0


@needs_newest
def test_evaluation_leaves_out_what_would_lose_part_of_an_image(tmp_path):
    processor, model, marker = vision_pair("llava")
    spoiled, cut, short = (
        {"images": [picture(0)], "prompt": prompt, "completion": answer}
        for prompt, answer in [("Look. " * 20 + marker, "Dots"), (marker, "Noise. " * 20), (marker, "Dots")]
    )
    expected = model(**fast.VisionSFTCollator(processor, max_length=64)([cut, short])).loss.item()
    args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=1, use_cpu=True, report_to=[])
    rows = [spoiled, cut, short]
    with pytest.raises(InputError, match="processing_class=processor"):
        train.use_packing(transformers.Trainer(model, args, train_dataset=rows), 64)
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, eval_dataset=rows, processing_class=processor
    )
    notices = " ".join(warnings_of(lambda: train.use_packing(trainer, 64, overlong="cut")))
    assert "VIS-3: evaluation leaves out 1 of 3" in notices
    assert "PACK-5: evaluation cuts" in notices
    assert "bfd_split" not in notices
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_run_that_ends_before_the_long_rows_is_named(tmp_path):
    def notices(max_steps):
        trainer = make("Trainer", tmp_path, examples([15] * 16), max_steps=max_steps)
        options = {"min_length": 2, "max_length": 8, "curriculum": "grow_p100", "divide_prompts": True}
        told = warnings_of(lambda: train.use_decomposition(trainer, 8, **options))
        return [notice for notice in told if "max_steps" in notice]

    assert "before any row of 4, 8 tokens, since an epoch has 28 steps" in notices(3)[0]
    assert notices(27) == notices(-1) == []
