"""``batchspec stats``."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json, show_notes, show_table
from batchspec.spec import OptionError
from batchspec.spec.options.checks import check_integer
from batchspec.spec.options.packing import PackingOptions
from batchspec.spec.shapes import JsonObject

_BAR = 40


@flags.reads_corpus
def stats(
    reading: flags.Reading,
    inputs: flags.Inputs,
    max_length: Annotated[
        list[str],
        Option(metavar="N", help="The most tokens in a row. Repeat it, or use commas, to compare several."),
    ],
    batch_size: Annotated[int, Option(help="The rows of a step.")] = 8,
    truncation_mode: flags.TruncationMode = "keep_start",
    overlong: flags.Overlong = "cut",
    sample: Annotated[int | None, Option(help="Measure only this many rows, picked at random.")] = None,
    plot: flags.Plot = None,
    json: flags.Json = False,
) -> None:
    """Measure the lengths, and compare padding with each packing strategy."""
    asked: list[Any] = [
        int(part) if part.strip().isdecimal() else part for part in ",".join(max_length).split(",")
    ]
    packings = {
        length: PackingOptions(length, truncation_mode=truncation_mode, overlong=overlong) for length in asked
    }
    check_integer("batch_size", batch_size, None, high=2**31)
    if reading.cut_turns is not None:
        if len(packings) > 1:
            raise OptionError(
                "--cut-turns cuts to one length. Give --max-length one, and run it once for each.", "CHAT-3"
            )
        reading = replace(reading, max_length=asked[0])

    from batchspec.data.jobs.plots import check_plot, plot_lengths
    from batchspec.data.jobs.stats import corpus_stats

    if plot is not None:
        check_plot(plot)
    with reading.open(inputs, sample=sample) as job:
        report, lengths = corpus_stats(job, [packings[length] for length in sorted(packings)], batch_size)
    if plot is not None:
        plot_lengths(plot, lengths, report["results"])
    if json:
        show_json(report | job.notes())
    else:
        _show(report)
        show_notes(job.notes())


def _show(report: JsonObject) -> None:
    sampled = f" They are a sample of {report['sampled_from']:,} rows." if report["sampled_from"] else ""
    skipped = f" {report['bad_rows']:,} bad rows were skipped." if report["bad_rows"] else ""
    repetition = report["repetition"] or {}
    groups = f" of {repetition['groups']:,} chats or other groups" if repetition.get("groups") else ""
    say(f"{report['documents']:,} documents{groups}, {report['tokens']:,} tokens.{sampled}{skipped}\n")
    most = max(span["documents"] for span in report["histogram"])
    show_table(
        ["Tokens", "Documents", ""],
        [
            (
                f"{span['from']:,} to {span['to']:,}",
                span["documents"],
                ("#" * -(-_BAR * span["documents"] // most)).ljust(_BAR),
            )
            for span in report["histogram"]
        ],
    )
    say()
    head = ["Min", *(f"{percentile}%" for percentile in report["percentiles"]), "Max", "Mean"]
    show_table(head, [[report["min"], *report["percentiles"].values(), report["max"], round(report["mean"])]])
    for result in report["results"]:
        say()
        show_table(
            [
                f"At {result['max_length']:,}",
                "Rows",
                "Fill",
                "Padding",
                "Truncated",
                "Untrainable",
                "Examples a step",
            ],
            [
                [
                    name,
                    layout["rows"],
                    f"{layout['fill']:.1%}",
                    *(layout[count] for count in ("padding", "truncated", "untrainable")),
                    f"{layout['examples_per_step']:,.1f}",
                ]
                for name, layout in {"unpacked": result["unpacked"], **result["strategies"]}.items()
            ],
        )
        if "sharing" in result:
            pairs, *counts = result["sharing"].values()
            say(f"\n  With use_sharing, on {pairs:,} examples:")
            show_table(["Positions", "Tokens", "Tokens computed"], [counts])
    if groups:
        say("\n  As trees:")
        show_table(["Tokens", "Distinct tokens"], [[repetition["tokens"], repetition["distinct_tokens"]]])
    say(f"\n{report['recommendation']}")
