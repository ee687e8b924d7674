"""``batchspec mix``."""

import re
from typing import Annotated

from typer import Argument, Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json, show_notes, show_table
from batchspec.spec import Ledger, OptionError
from batchspec.spec.options.mixing import MixedOptions, Source, Weights, read_max_passes
from batchspec.spec.shapes import JsonObject


@flags.reads_corpus
def mix(
    reading: flags.Reading,
    sources: Annotated[
        list[str],
        Argument(
            metavar="NAME=INPUT...",
            help="Each source's file, folder or glob. Repeat a name to give it several.",
            show_default=False,
        ),
    ],
    weights: Annotated[
        list[str],
        Option(
            metavar="[STEP:]NAME=WEIGHT,...[:SETTING=N,...]",
            help="Shares of the tokens, such as web=7,code=3. Repeat it for later stages: 900:web=2,code=8. "
            "A later stage may set the size of its steps: 900:web=1:max_length=8192,rows_per_step=16.",
        ),
    ],
    max_length: flags.MaxLength,
    rows_per_step: Annotated[int, Option(help="The rows of an optimizer step, on all ranks together.")],
    steps: Annotated[int, Option(help="The optimizer steps of the run.")],
    strategy: flags.OptionalStrategy = None,
    truncation_mode: flags.TruncationMode = "keep_start",
    overlong: flags.Overlong = "cut",
    max_passes: Annotated[float | None, Option(help="Refuse more passes than this over any source.")] = None,
    seed: Annotated[int, Option(help="It decides the order of each pass.")] = 0,
    plot: flags.Plot = None,
    output: Annotated[
        flags.Location | None, flags.location("Write the mixed rows: a .parquet file, or a folder.")
    ] = None,
    kind: flags.Format = None,
    shard_tokens: flags.ShardTokens = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Show what a run takes from each source of a mixture, and perhaps write its rows.

    By default, bfd_split divides long documents. To divide or cut one that has a prompt, name --strategy.
    """
    inputs, stages = _read_sources(sources), [_read_stage(stage) for stage in weights]
    options: JsonObject = {
        "max_length": max_length,
        "rows_per_step": rows_per_step,
        "steps": steps,
        "strategy": "bfd_split" if strategy is None else strategy,
        "truncation_mode": truncation_mode,
        "overlong": overlong,
        "seed": seed,
    }
    checked = MixedOptions(**options)  # These three refuse before any file is read.
    checked.mix([Source(name, 0) for name in inputs], stages)
    read_max_passes(max_passes)

    from batchspec.data.jobs.mix import (
        count_rows,
        describe_sources,
        describe_stages,
        plan_mixture,
        write_mixture,
    )
    from batchspec.data.jobs.plots import after_writing, check_plot, plot_mixture
    from batchspec.data.jobs.shards import choose_target

    if plot is not None:
        check_plot(plot)
    target = None if output is None else choose_target(output, kind, shard_tokens, overwrite)
    with reading.open_each(list(inputs.values()), target) as jobs:
        run = plan_mixture(
            dict(zip(inputs, jobs)), stages, max_passes, options, may_divide=strategy is not None
        )
        sampler = run.sampler
        if target is not None:
            write_mixture(jobs, run, options, target)
    if plot is not None:
        with after_writing(output):
            plot_mixture(plot, sampler)

    described = describe_sources(sampler)
    ledger = run.ledger + Ledger(bad_rows=sum(job.corpus.bad_rows for job in jobs))
    if json:
        reports = {name: described[name] | job.notes() for name, job in zip(inputs, jobs)}
        show_json(
            {"sources": reports, **describe_stages(sampler), "fill": ledger.fill, "ledger": ledger.to_dict()}
        )
        return
    sizes = " or ".join(f"{size:,}" for size in sorted({shape.rows_per_step for shape in sampler.shapes}))
    say(f"{steps:,} steps of {sizes} rows hold {ledger.tokens_out:,} tokens. Fill: {ledger.fill:.2%}.\n")
    _show(described, sampler.stages)
    for reason in ("truncated", "overlong"):
        if reason in ledger.dropped:
            say(
                f"Long documents lose {ledger.dropped[reason]:,} tokens. To keep them, use --strategy bfd_split."
            )
    if ledger.untrainable:
        say(f"{ledger.untrainable:,} documents have no target, counted once for each pass.")
    if ledger.bad_rows:
        say(f"{ledger.bad_rows:,} bad rows were skipped.")
    for name, job in zip(inputs, jobs):
        show_notes(job.notes(), f"{name}: ")
    if output is not None:
        say(
            f"Wrote {count_rows(sampler):,} rows to {output}. Read them in order: a shuffle undoes the stages."
        )


def _read_sources(given: list[str]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for text in given:
        name, _, path = text.partition("=")
        if not name or not path:
            raise OptionError(f"{text!r} is not a source. Write NAME=INPUT, such as web=web.jsonl.", "MIX-1")
        sources.setdefault(name, []).append(path)
    return sources


def _read_stage(text: str) -> tuple[int, Weights, dict[str, int]]:
    first_step, _, listed = text.partition(":")
    if not first_step.strip().isdecimal():
        first_step, listed = "0", text
    settings = {}
    if sized := re.fullmatch(r"(.*=[^=:]*):((?:\s*[\w-]+\s*=\s*\d+\s*(?:,|$))+)", listed):
        listed = sized[1]
        settings = {
            name.replace("-", "_"): int(size) for name, size in re.findall(r"([\w-]+)\s*=\s*(\d+)", sized[2])
        }
    weights: dict[str, float] = {}
    for entry in listed.split(","):
        name, _, weight = (part.strip() for part in entry.partition("="))
        if name in weights:
            raise OptionError(f"--weights {text} names {name!r} twice. Keep one.", "MIX-2")
        try:
            weights[name] = float(weight)
        except ValueError:
            raise OptionError(
                f"{entry!r} in --weights {text} is not NAME=WEIGHT. Write, for example, web=0.7,code=0.3.",
                "MIX-2",
            ) from None
    return int(first_step), weights, settings


def _show(sources: dict[str, JsonObject], stages: list[tuple[int, dict[str, float]]]) -> None:
    show_table(
        ["Source", "Has", "Tokens", "Share", "Passes", "Unused"],
        [
            (
                name,
                used["available"],
                used["tokens"],
                f"{used['share']:.2%}",
                f"{used['passes']:.2f}",
                used["unused"],
            )
            for name, used in sources.items()
        ],
    )
    if len(stages) > 1:
        say()
        show_table(
            ["Share from step", *(f"{first_step:,}" for first_step, _ in stages)],
            [(name, *(f"{shares[name]:.1%}" for _, shares in stages)) for name in sources],
        )
