"""``batchspec decompose``."""

from typing import Annotated

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json, show_notes, show_table
from batchspec.spec.options.decomposition import CURRICULA, DDOptions
from batchspec.spec.shapes import JsonObject

_METHODS = {
    "decomposition": "Dataset Decomposition",
    "wrapped": "Concatenate and chunk",
    "bfd": "Best-fit packing (bfd)",
}


@flags.reads_corpus
def decompose(
    reading: flags.Reading,
    inputs: flags.Inputs,
    min_length: Annotated[int, Option(help="The shortest piece, a power of two.")] = 256,
    max_length: Annotated[int, Option(help="The longest piece, a power of two.")] = 8192,
    tokens_per_step: Annotated[int, Option(help="The tokens of an optimizer step.")] = 2**19,
    tails: Annotated[
        str, Option(help="What to do with the tails below --min-length: drop or pack.")
    ] = "drop",
    curriculum: Annotated[str, Option(help=f"For the picture: one of {', '.join(CURRICULA)}.")] = "grow_p2",
    cycles: Annotated[int, Option(help="For the picture: how many times the curriculum runs.")] = 1,
    plot: flags.Plot = None,
    output: Annotated[
        flags.Location | None, flags.location("A folder to write a data set for each bucket into.")
    ] = None,
    divide_prompts: Annotated[
        bool,
        Option("--divide-prompts", help="Write the buckets even if that parts targets from their prompt."),
    ] = False,
    kind: flags.Format = None,
    shard_tokens: flags.ShardTokens = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Show what Dataset Decomposition makes of a corpus, and perhaps write its buckets."""
    settings: JsonObject = {
        "min_length": min_length,
        "max_length": max_length,
        "curriculum": curriculum,
        "tails": tails,
    }
    options = DDOptions(
        tokens_per_step=tokens_per_step, cycles=cycles, divide_prompts=divide_prompts, **settings
    )

    from batchspec.data.jobs.decompose import decompose_corpus
    from batchspec.data.jobs.plots import after_writing, check_plot, plot_buckets
    from batchspec.data.jobs.shards import choose_target
    from batchspec.fast import DDSampler

    if plot is not None:
        check_plot(plot)
    target = None if output is None else choose_target(output, kind, shard_tokens, overwrite, folder=True)
    with reading.open(inputs, target) as job:
        report, lengths = decompose_corpus(job, options, target)
    if plot is not None:
        steps = any(bucket["steps"] for bucket in [*report["buckets"], report.get("packed_tails")] if bucket)
        sampler = DDSampler(lengths, tokens_per_step, cycles=cycles, **settings) if steps else None
        with after_writing(output):
            plot_buckets(plot, report["buckets"], sampler, f"Curriculum: {curriculum}")
    if json:
        show_json(report | {"ledger": report["ledger"].to_dict()} | job.notes())
    else:
        _show(report, options)
        show_notes(job.notes())
        if output is not None:
            say(f"Wrote a data set for each bucket to {output}.")


def _show(report: JsonObject, options: DDOptions) -> None:
    ledger, buckets = report["ledger"], report["buckets"]
    skipped = f" {ledger.bad_rows:,} bad rows were skipped." if ledger.bad_rows else ""
    say(f"{ledger.documents_in:,} documents, {ledger.tokens_in:,} tokens.{skipped}\n")
    if options.packs_tails:
        buckets = [{**report["packed_tails"], "length": "Tails"}, *buckets]
    total: JsonObject = {key: sum(bucket[key] for bucket in buckets) for key in ("pieces", "tokens", "steps")}
    show_table(
        ["Length", "Pieces", "Tokens", "Share", f"Steps of {options.tokens_per_step:,}"],
        [
            (
                bucket["length"],
                bucket["pieces"],
                bucket["tokens"],
                f"{bucket['tokens'] / max(1, ledger.tokens_out):.1%}",
                bucket["steps"],
            )
            for bucket in [*buckets, {**total, "length": "All"}]
        ],
    )
    (_, tail), *lower = ((each["min_length"], each["tokens"]) for each in report["tails"])
    fate = f"tail, packed into {buckets[0]['rows']:,} rows," if options.packs_tails else "dropped tail"
    say(f"\nThe {fate} is {tail:,} tokens, {tail / max(1, ledger.tokens_in):.1%} of the corpus.")
    if tail and not options.packs_tails:
        show_table(
            ["Minimum", "Would also keep", "Tail"],
            [(least, tail - tokens, f"{tokens / ledger.tokens_in:.1%}") for least, tokens in lower],
        )
        say("--tails pack keeps all of it, in rows that have boundaries.")
    say()
    show_table(
        [f"At {options.max_length:,}", "Average length", "Average context"],
        [
            (_METHODS[name], f"{averages['length']:,.0f}", f"{averages['context']:,.0f}")
            for name, averages in report["averages"].items()
        ],
    )
    say(
        f"\nAttention costs {report['attention_cost']:.1%} of what it does in fixed rows of {options.max_length:,}."
    )
