import tempfile
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchspec import fast
from tests.benchmarks.tools import (
    best_times,
    cost,
    histogram,
    lognormal,
    peak_bytes,
    report,
    speedup,
    token_lists,
    touched_bytes,
)
from tests.helpers import run_python, write_jsonl


def planning(arguments):
    """plan_packing against the faster of LightBinPack's obfd and obfdp."""
    import lightbinpack

    for max_length in (2048, 8192, 131_072):
        each = []
        for count in (10**6, 10**7):
            lengths = lognormal(count, max_length)
            ours = partial(fast.plan_packing, lengths, max_length)
            peers = [
                partial(peer, lengths.tolist(), max_length)
                for peer in (lightbinpack.obfd, lightbinpack.obfdp)
            ]
            # The peer breaks ties differently, so only the number of rows can be equal.
            assert len(ours()) == len(peers[0]())
            times = best_times(ours, ours, *peers, rounds=7 if count == 10**6 else 2)
            speedup(f"{count:,} documents at {max_length:,}", min(times[:2]), min(times[2:]), 8)
            each.append(min(times[:2]) / count)
        report("  time for a document, 10M over 1M", each[1] / each[0])
        report("  memory for a document", peak_bytes(ours) / count, " B", at_most=64)


def dataset(arguments):
    """pack_dataset on 300,000 documents at 2,048, against TRL and against copying the tokens."""
    import datasets
    import trl

    warnings.simplefilter("ignore")
    values, lists = token_lists(lognormal(300_000, 2048))
    source = datasets.Dataset(pa.table({"input_ids": lists}), fingerprint="benchmark")
    theirs = partial(trl.pack_dataset, source, 2048)
    windowed = partial(fast.pack_dataset, source, 2048, map_kwargs={"batch_size": 1000})
    assert windowed().data.table.equals(theirs().data.table)
    [peer] = best_times(theirs, rounds=2)
    same, whole, copy = best_times(windowed, partial(fast.pack_dataset, source, 2048), values.copy, rounds=9)
    speedup(f"{len(values):,} tokens, TRL's window of 1,000", same, peer, 35)
    speedup("all at once", whole, peer, 35)
    cost("all at once, over a plain copy", whole, copy, 1.5)


def stream(arguments):
    """From a stream of 30,000 documents to batches of 8 rows of 2,048, against TRL's packing and collator."""
    import datasets
    import trl
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    warnings.simplefilter("ignore")

    def documents(count):
        _, lists = token_lists(lognormal(count, 2048))
        table = pa.table({"input_ids": lists, "labels": lists})
        return datasets.Dataset(table, fingerprint="benchmark").to_iterable_dataset()

    def ours(source):
        feed = fast.Feed(source, fast.StreamSampler(2048, 8), fast.SFTCollator(0))
        return sum(int(step.targets) for step in feed)

    def theirs(source):
        rows, collator, targets = iter(trl.pack_dataset(source, 2048)), DataCollatorForLanguageModeling(0), 0
        while examples := list(islice(rows, 8)):
            targets += int((collator(examples)["labels"] != -100).sum())
        return targets

    small, large = documents(3000), documents(30_000)
    assert ours(small) == theirs(small)
    speedup("to batches", *best_times(partial(ours, large), partial(theirs, large), rounds=2), 10)
    peaks = [peak_bytes(partial(ours, source)) for source in (small, large)]
    report("memory for ten times the documents", peaks[1] / peaks[0], detail=f"{peaks[1] / 2**20:.1f} MiB")


def histograms(arguments):
    """The rows that bfd needs on published length histograms."""
    for name, max_length, rows in [
        ("wikipedia_bert_512", 512, 8_138_483),
        ("squad_384", 384, 40_631),
        ("openchat_v1_2048", 2048, 4673),
    ]:
        if (lengths := histogram(arguments, name)) is not None:
            plan = fast.plan_packing(lengths, max_length)
            assert len(plan) == rows
            report(
                name, len(plan), "", detail=f"the tokens fill {-(-plan.ledger.tokens_out // max_length):,}"
            )


def tight(arguments):
    """The tight strategy against bfd."""
    lengths = lognormal(10**6, 2048, mu=6.4, sigma=0.3)
    ours, bfd = (
        partial(fast.plan_packing, lengths, 2048, strategy=strategy) for strategy in ("tight", "bfd")
    )
    over = [100 * (len(plan) / plan.lower_bound - 1) for plan in (ours(), bfd())]
    report(
        "1M clustered lengths: rows over the bound",
        over[0],
        "%",
        at_most=0.1,
        detail=f"{over[0]:.4f}%; bfd: {over[1]:.2f}%",
    )
    cost("time, over bfd's", *best_times(ours, bfd), 10)
    for name, max_length, most in [
        ("wikipedia_bert_512", 512, 8_135_727),
        ("squad_384", 384, 40_631),
        ("openchat_v1_2048", 2048, 4673),
    ]:
        if (lengths := histogram(arguments, name)) is not None:
            report(name, len(fast.plan_packing(lengths, max_length, strategy="tight")), "", at_most=most)


def tight_memory(arguments):
    """The memory that tight touches on 10M documents, over bfd's. It needs Linux."""
    for name, max_length, shape, window in [
        ("clustered lengths", 2048, {"mu": 6.4, "sigma": 0.3}, None),
        ("the same in windows of 100,000", 2048, {"mu": 6.4, "sigma": 0.3}, 100_000),
        ("clustered lengths", 131_072, {"mu": 10.56, "sigma": 0.3}, None),
        ("spread lengths", 131_072, {"mu": 10, "sigma": 1}, None),
    ]:
        plan = partial(fast.plan_packing, lognormal(10**7, **shape), max_length, window=window)
        fast.plan_packing([4, 4, 3, 3, 3, 3], 10, strategy="tight")  # Loads the kernels.
        ours, bfd = (touched_bytes(partial(plan, strategy=strategy)) for strategy in ("tight", "bfd"))
        detail = f"{ours / 10**7:.0f} against {bfd / 10**7:.0f} B for a document"
        report(f"{name}, at {max_length:,}", ours / bfd, at_most=2, detail=detail)
        cost("  time", *best_times(partial(plan, strategy="tight"), plan, rounds=2), 10)


def balance(arguments):
    """The costliest of 8 ranks over their mean, with one row of 8,192 each under bfd_split."""
    published = histogram(arguments, "wikipedia_documents")
    for balanced in (False, True):
        lengths = lognormal(10**6) if published is None else published
        steps = fast.PackedSampler(lengths, 8192, 8, strategy="bfd_split", balanced=balanced, drop_last=True)
        costs = np.array([np.add.reduceat(step.lengths**2, step.offsets[:-1]) for step in steps])
        ratio = (costs.max(axis=1) / costs.mean(axis=1)).mean()
        report(f"balanced={balanced}", ratio, at_most=1.02 if balanced else None, detail=f"{ratio:.4f}")


def startup(arguments):
    """Whole commands on a tiny file, with a warm Numba cache."""
    with tempfile.TemporaryDirectory() as folder:
        source = write_jsonl(Path(folder, "in.jsonl"), [{"input_ids": [1, 2, 3]}])
        command = partial(run_python, "-m", "batchspec.cli")
        flags = "--max-length", 4, "--output", Path(folder, "out.parquet"), "--overwrite"
        packing, helping = best_times(partial(command, "pack", source, *flags), partial(command, "--help"))
    report("batchspec pack", packing, " s", at_most=1)
    report("batchspec --help", helping, " s")


BENCHMARKS = [planning, dataset, stream, histograms, tight, tight_memory, balance, startup]
