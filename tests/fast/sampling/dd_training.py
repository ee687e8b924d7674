"""Trains a tiny model on the DD sampler: alone, or as one of the ranks that run_ranks starts."""

import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader

from batchspec import fast
from batchspec.fast.core.exiting import pause_at_exit
from tests.models import llama


def train(rank=0, world_size=1, steps=None):
    random = np.random.default_rng(0)
    store = fast.TokenStore.from_examples(
        {"input_ids": random.integers(0, 300, n)} for n in random.integers(1, 40, 24)
    )
    sampler = fast.DDSampler(
        store.lengths, 32, min_length=2, max_length=16, next_token=True, rank=rank, world_size=world_size
    )
    model = llama()
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in islice(DataLoader(store, batch_sampler=sampler, collate_fn=fast.SFTCollator(0)), steps):
        wrapped(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    weights = train(distributed.get_rank(), distributed.get_world_size())
    if distributed.get_rank() == 1:
        torch.save(weights, Path(sys.argv[1], "weights.pt"))
    distributed.barrier()
    pause_at_exit()
