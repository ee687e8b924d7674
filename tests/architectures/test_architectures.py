"""A sample of ``nox -s architectures``."""

import pytest
import torch

from batchspec import train
from batchspec.spec import OptionError
from tests.architectures import examining
from tests.architectures.building import NAMES, build
from tests.architectures.page import write_page
from tests.helpers import ROOT
from tests.models import needs_newest

pytestmark = needs_newest


def test_one_of_each_outcome_is_as_the_page_says():
    examinations = [examining.examine(name) for name in ("zamba2", "stablelm", "deepseek_v32", "minimax")]
    assert [(each.packing.verdict, each.sharing.verdict) for each in examinations] == [
        ("by segment", "yes"),
        ("own attention", "refused"),
        ("refused", "refused"),
        ("refused", "refused"),
    ]
    page = (ROOT / "docs/architectures.md").read_text()
    for row in write_page(examinations).splitlines():
        assert not row.startswith("| `") or row.partition("` |")[2] in page
    assert [name for name in NAMES if f"`{name}`" not in page] == []


def test_a_model_that_is_accepted_and_wrong_would_be_found(monkeypatch):
    monkeypatch.setattr(train, "use_attention", lambda model, max_length: model)
    assert examining.examine("jamba").is_wrong()


def test_wrong_positions_are_refused_however_little_they_weigh():
    model = build("bart", torch.bfloat16)
    model.model.decoder.embed_positions.weight.data *= 0.05
    for call in (train.use_attention, train.use_sharing):
        with pytest.raises(OptionError, match="other positions|other results"):
            call(model)
