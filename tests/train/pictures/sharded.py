"""One of two gloo ranks that pack and share pictures with a model which FSDP has sharded."""

import warnings

import torch
from torch.distributed.fsdp import fully_shard

from batchspec import fast, train
from batchspec.fast.core.exiting import pause_at_exit
from batchspec.spec import BatchSpecWarning
from tests.models import vision_pair
from tests.train.pictures.test_packing import each_alone, packed
from tests.train.pictures.test_sharing import A, B, assert_exact, batch_of, pair, results

warnings.simplefilter("error", BatchSpecWarning)
torch.distributed.init_process_group("gloo")
mesh = torch.distributed.init_device_mesh("cpu", (2,))
processor, whole, _ = vision_pair("qwen3_vl")


def sharded():
    model = vision_pair("qwen3_vl")[1]
    for module in (*model.model.visual.blocks, *model.model.language_model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def gathered(found):
    return *found[:-1], {name: gradient.full_tensor() for name, gradient in found[-1].items()}


model = sharded()
collator = train.pack_images(model, fast.VisionSFTCollator(processor))
assert_exact(gathered(packed(collator, model)), each_alone(processor, whole))

batch = batch_of(processor, [pair([A]), pair([B])])
assert_exact(gathered(results(train.use_sharing(sharded()), batch)), results(whole, batch))
pause_at_exit()
