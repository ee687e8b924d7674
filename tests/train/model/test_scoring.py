"""target_log_probs, and sharing inside packed batches."""

import peft
import pytest
import torch

from batchspec import fast, train
from batchspec.spec import InputError, OptionError
from batchspec.train.model import scoring
from tests.train.families import tiny

PROMPT = list(range(10, 40))
ANSWERS = [[5, 6, 7], [5, 6, 8, 9], [3], [5, 6, 7]]
ROLLOUTS = [
    {
        "input_ids": PROMPT + answer,
        "completion_mask": [0] * 30 + [1] * len(answer),
        "advantages": [0.5] * (30 + len(answer)),
    }
    for answer in ANSWERS
]


def batch_of(**options):
    return fast.SFTCollator(0, extra_columns={"advantages": 0.0}, **options)(ROLLOUTS)


def alone(model, temperature=1.0):
    """The targets' log-probabilities, end to end, with each rollout run alone."""
    scores = []
    for rollout in ROLLOUTS:
        ids = torch.tensor(rollout["input_ids"])
        logits = model(ids[None]).logits[0, 29:-1].float() / temperature
        scores.append(logits.log_softmax(-1).gather(1, ids[30:, None])[:, 0])
    return torch.cat(scores)


def with_gradients(model, scores):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return scores, torch.autograd.grad(
        (scores * torch.linspace(1, 2, len(scores))).sum(), weights, allow_unused=True
    )


def assert_scores_as_alone(model, prepare, batch, temperature=1.0):
    expected = with_gradients(model, alone(model, temperature))
    scores = train.target_log_probs(prepare(model), batch, temperature=temperature)
    is_target = batch["labels"] != -100
    assert scores.shape == is_target.shape
    assert not scores[~is_target].any()
    torch.testing.assert_close(with_gradients(model, scores[is_target]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("prepare", "padding_free"),
    [
        (lambda model: model, False),
        (train.use_attention, True),
        (train.use_sharing, False),
        (train.use_sharing, True),
    ],
    ids=["stock", "by segment", "shared", "shared and padding-free"],
)
def test_the_head_sees_only_targets_a_chunk_at_a_time(monkeypatch, prepare, padding_free):
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 4 * 300)
    model = tiny("llama", vocab_size=300)
    assert_scores_as_alone(model, prepare, batch_of(padding_free=padding_free), temperature=0.7)
    rows = []
    model.lm_head.register_forward_hook(lambda head, inputs, logits: rows.append(logits.shape[:2].numel()))
    train.target_log_probs(model, batch_of(padding_free=padding_free))
    assert (max(rows), sum(rows)) == (4, sum(map(len, ANSWERS)) + 2)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("cohere", {"logit_scale": 3.0}),
        ("granite", {"logits_scaling": 4.0}),
    ],
)
def test_what_a_model_does_after_its_head_is_applied(family, settings):
    assert_scores_as_alone(tiny(family, **settings), train.use_sharing, batch_of())


def test_an_adapter_on_the_head_is_applied():
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False
    )
    assert_scores_as_alone(peft.get_peft_model(tiny("llama"), config), train.use_sharing, batch_of())


def test_pairs_and_shifted_labels():
    model = tiny("llama")
    pairs = fast.PreferenceCollator(0)(
        [{"prompt_ids": PROMPT, "chosen_ids": ANSWERS[0], "rejected_ids": ANSWERS[1]}]
    )
    torch.testing.assert_close(
        train.target_log_probs(model, pairs)[pairs["completion_mask"] == 1], alone(model)[:7]
    )
    store = fast.TokenStore.from_examples([{"input_ids": PROMPT[:9]}])
    batch = fast.SFTCollator(0).gather_rows(
        store, fast.decompose([9], min_length=8, max_length=8, next_token=True)
    )
    torch.testing.assert_close(-train.target_log_probs(model, batch).mean(), model(**batch).loss)


def test_a_batch_with_no_target_reaches_every_weight():
    model = train.use_sharing(tiny("llama"))
    train.target_log_probs(
        model, fast.SFTCollator(0).gather(fast.TokenStore.from_examples(ROLLOUTS), [])
    ).sum().backward()
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_refusals():
    model = tiny("llama")
    with pytest.raises(OptionError, match="temperature=0"):
        train.target_log_probs(model, batch_of(), temperature=0)
    with pytest.raises(InputError, match="no labels"):
        train.target_log_probs(model, {"input_ids": torch.ones(1, 2).long()})
    with pytest.raises(OptionError, match="Call use_attention"):
        train.target_log_probs(tiny("bloom"), batch_of(padding_free=True))
    model.register_forward_hook(lambda model, inputs, output: setattr(output, "logits", output.logits.relu()))
    with pytest.raises(OptionError, match="changes its logits after its head"):
        train.target_log_probs(Wrapped(model), batch_of())
    assert not model.lm_head._forward_hooks


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**batch)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_sharing_computes_a_common_prefix_of_packed_documents_once(family, packs):
    model = tiny(family)
    store = fast.TokenStore.from_examples({"input_ids": rollout["input_ids"]} for rollout in ROLLOUTS)
    batch = fast.SFTCollator(0).gather_rows(store, fast.plan_packing(store.lengths, 70))
    expected = train.use_attention(tiny(family))(**batch).logits
    train.use_sharing(train.use_attention(model) if packs else model)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-5, rtol=1e-5)
    counts = model.batchspec_gate.counts
    assert counts.tokens_computed < counts.positions / 3
    assert train.check_model(model)
