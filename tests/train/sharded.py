"""One of two gloo ranks that train a model which FSDP has sharded."""

import sys

import torch
from torch.distributed.fsdp import fully_shard

from batchspec import train
from batchspec.fast.core.exiting import pause_at_exit
from tests.train.families import alone, documents, gradients, packed, tiny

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
sys.stdout.write(model.config._attn_implementation)
pause_at_exit()
