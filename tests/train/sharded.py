"""One of two gloo ranks that train a model which FSDP has sharded."""

import sys

import torch
from torch.distributed.fsdp import fully_shard

from batchspec import train
from batchspec.fast.core.exiting import pause_at_exit
from tests.models import OLD
from tests.train.families import alone, documents, gradients, hybrid, packed, tiny
from tests.train.sharing.test_models import padded, results

torch.distributed.init_process_group("gloo")
mesh = torch.distributed.init_device_mesh("cpu", (2,))
row, whole = documents([9, 20, 3]), tiny("mistral")

model = tiny("mistral").to("meta")
train.use_attention(model)
model.to_empty(device="cpu").load_state_dict(whole.state_dict())
model.model.rotary_emb = whole.model.rotary_emb
for module in (*model.model.layers, model.model, model):
    fully_shard(module, mesh=mesh)

actual = gradients(model, model(**packed(row)).logits[0])
gathered = {name: value if name == "logits" else value.full_tensor() for name, value in actual.items()}
torch.testing.assert_close(gathered, alone(whole, row), atol=3e-5, rtol=1e-4)

if not OLD:  # A hybrid that is sharded first, and whose ranks call its recurrent layer unequally often.
    whole, sharded = hybrid("qwen3_5_text"), hybrid("qwen3_5_text")
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    train.use_sharing(train.use_attention(sharded))
    rows = [[ids.tolist() for ids in documents(lengths)] for lengths in ([20, 5, 3], [4, 300, 2])]
    batches = [padded([prompt + first, prompt + second]) for prompt, first, second in rows]
    actual = results(sharded, batches[torch.distributed.get_rank()])
    expected = [results(whole, batch) for batch in batches]
    for name, value in list(actual.items())[1:]:
        mean = (expected[0][name] + expected[1][name]) / 2
        torch.testing.assert_close(value.full_tensor(), mean, atol=1e-5, rtol=1e-4)
sys.stdout.write(model.config._attn_implementation)
pause_at_exit()
