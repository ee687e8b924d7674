import importlib
from functools import partial
from typing import NamedTuple

import numpy as np

from batchspec import fast
from tests.benchmarks.tools import best_times, duration, report, speedup

RANKS = 8
LIMITS = (4096, 8192, 16384, 32768)


class Rollouts(NamedTuple):
    lengths: np.ndarray
    groups: np.ndarray | None = None
    prompt_lengths: np.ndarray | None = None


def draw(random, mu, sigma, count, most):
    return random.lognormal(mu, sigma, count).astype(np.int64).clip(1, most)


def ungrouped(seed, count=256):
    return Rollouts(draw(np.random.default_rng(seed), 5.8, 1.0, count, 4096))


def grouped(prompt, answer, seed, count=256):
    """Groups of 8. `prompt` and `answer` are each the mu and sigma of a log-normal."""
    random, groups = np.random.default_rng(seed), np.arange(count) // 8
    prompts = draw(random, *prompt, count // 8, 2048)[groups]
    return Rollouts(prompts + draw(random, *answer, count, 2048), groups, prompts)


WORKLOADS = {
    "no groups": ungrouped,
    "groups, long prompts": partial(grouped, (6.9, 0.3), (5.4, 0.6)),
    "groups, wide spread": partial(grouped, (5.8, 1.0), (5.8, 1.0)),
}


def plan(rollouts, max_tokens):
    return fast.plan_micro_batches(**rollouts._asdict(), max_tokens=max_tokens, world_size=RANKS)


def tokens_of(rollouts, sequences):
    """With each prompt counted once."""
    tokens = rollouts.lengths[sequences].sum()
    if rollouts.groups is None:
        return tokens
    prompts = rollouts.prompt_lengths[sequences]
    _, firsts = np.unique(rollouts.groups[sequences], return_index=True)
    return tokens - prompts.sum() + prompts[firsts].sum()


def rank_tokens(rollouts, micro_batches):
    tokens = [tokens_of(rollouts, sequences) for sequences in micro_batches]
    return np.reshape(tokens, (-1, RANKS)).sum(axis=0)


def over_the_mean(loads):
    return 100 * (max(loads) / np.mean(loads) - 1)


def sequences_of(planned):
    return np.split(planned.documents, planned.offsets[1:-1])


def balance(arguments, seeds=1000):
    """The busiest of 8 ranks over the mean, on 256 log-normal sequences: the worst of 1,000 seeds."""
    for name, workload in WORKLOADS.items():
        for max_tokens in LIMITS:
            excess, at_bound = [], 0
            for rollouts in map(workload, range(seeds)):
                planned = plan(rollouts, max_tokens)
                excess.append(over_the_mean(rank_tokens(rollouts, sequences_of(planned))))
                at_bound += len(planned) == planned.lower_bound
            detail = (
                f"median {np.median(excess):.2f}%; {sum(each > 1 for each in excess)} seeds over 1%; "
                f"{at_bound} at the lower bound"
            )
            report(f"{name}, max_tokens={max_tokens:,}", max(excess), "%", at_most=1, detail=detail)


def verls_plan(balancing, rollouts, max_tokens):
    """Two calls: verl's sharing among ranks, and that followed by each rank's micro-batches.

    The second stage runs again for a rank that must match the others' number, which stands in for the all-reduce.
    It also sums the mask and copies each micro-batch's tensors, so its time is more than planning.
    """
    import torch
    from tensordict import TensorDict

    lengths = torch.from_numpy(rollouts.lengths)
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).to(torch.int8)

    def ranks():
        if rollouts.groups is not None:
            return balancing.get_group_balanced_partitions(lengths.tolist(), rollouts.groups.tolist(), RANKS)
        workloads = balancing.calculate_workload(lengths).tolist()
        return balancing.get_seqlen_balanced_partitions(workloads, RANKS, equal_size=True)

    def split(sequences, least=None):
        batch = TensorDict({"input_ids": mask[sequences], "attention_mask": mask[sequences]}, len(sequences))
        _, parts = balancing.rearrange_micro_batches(batch, max_tokens, min_num_micro_batch=least)
        return [np.array(sequences)[part] for part in parts]

    def micro_batches():
        shares = ranks()
        splits = [split(share) for share in shares]
        while len(set(map(len, splits))) > 1:
            most = max(map(len, splits))
            splits = [own if len(own) == most else split(share, most) for share, own in zip(shares, splits)]
        return [micro_batch for turn in zip(*splits) for micro_batch in turn]

    return ranks, micro_batches


def against_verl(arguments, seeds=20):
    """Plans and time beside verl's balancing, at max_tokens=16,384. Figures of plans are means over 20 seeds."""
    try:
        balancing = importlib.import_module("verl.utils.seqlen_balancing")
    except ImportError as error:
        print(f"  skipped: {error}. Install verl 0.9.1 with --no-deps, and then what it imports.")
        return
    max_tokens = 16384

    def figures(rollouts, micro_batches):
        loads = rank_tokens(rollouts, micro_batches)
        work = [balancing.calculate_workload(rollouts.lengths[part]).sum() for part in micro_batches]
        by_verls_measure = over_the_mean(np.reshape(work, (-1, RANKS)).sum(axis=0))
        return len(micro_batches), loads.max(), over_the_mean(loads), by_verls_measure

    labels = (
        ("micro-batches", ""),
        ("tokens on the busiest rank, each prompt once", ""),
        ("busiest over the mean, in those tokens", "%"),
        ("the same in verl's workload, with no sharing", "%"),
    )
    for name, workload in WORKLOADS.items():
        print(f"  {name}")
        ours, theirs = [], []
        for rollouts in map(workload, range(seeds)):
            ours.append(figures(rollouts, sequences_of(plan(rollouts, max_tokens))))
            _, micro_batches = verls_plan(balancing, rollouts, max_tokens)
            theirs.append(figures(rollouts, micro_batches()))
        for (label, unit), our, their in zip(labels, np.mean(ours, axis=0), np.mean(theirs, axis=0)):
            report(f"  {label}", our, unit, detail=f"verl: {their:,.2f}{unit}")
        for count in (256, 4096):
            rollouts = workload(0, count)
            our_time, ranks_time, both_time = best_times(
                partial(plan, rollouts, max_tokens), *verls_plan(balancing, rollouts, max_tokens), rounds=3
            )
            speedup(f"  {count:,} sequences, against its ranks alone", our_time, ranks_time)
            print(f"    with its micro-batches, rank after rank: {duration(both_time)}")


BENCHMARKS = [balance, against_verl]
