import pytest
import torch

from batchspec import fast
from tests.helpers import numbered
from tests.models import llama

EXAMPLES = [{"input_ids": ids} for ids in numbered([5, 9, 1, 4, 7, 3])]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "options", [{}, {"padding_free": True}, {"padding_free": True, "pad_to_multiple_of": 8}]
)
@torch.no_grad()
def test_each_document_gets_its_own_logits_and_the_same_loss(attention, options):
    model = llama(attn_implementation=attention)
    store = fast.TokenStore.from_examples(EXAMPLES)
    batch = fast.SFTCollator(0, **options).gather_rows(store, fast.plan_packing(store.lengths, 12))
    packed = model(**batch)
    leaky = model(**{**batch, "use_cache": True})
    for example in EXAMPLES:
        ids = torch.tensor([example["input_ids"]])
        torch.testing.assert_close(packed.logits[torch.isin(batch["input_ids"], ids)], model(ids).logits[0])
    torch.testing.assert_close(packed.loss, model(**fast.SFTCollator(0)(EXAMPLES)).loss)
    assert (leaky.logits - packed.logits).abs().max() > 1e-3
