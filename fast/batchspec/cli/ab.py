"""``batchspec ab``."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json, show_notes


@flags.reads_corpus
def ab(
    reading: flags.Reading,
    inputs: flags.Inputs,
    model: Annotated[
        str, Option(metavar="NAME_OR_DIR", help="The model to train. It also gives the tokenizer.")
    ],
    max_length: flags.MaxLength,
    output: Annotated[flags.Location, flags.location("The folder to write the report into.")] = Path(
        "ab-report"
    ),
    examples: Annotated[int, Option(help="The examples to train on, picked at random.")] = 512,
    held_out: Annotated[int, Option(help="The examples to evaluate on; at most half of all.")] = 64,
    batch_size: Annotated[int, Option(help="The rows of a step, in both runs.")] = 8,
    learning_rate: Annotated[float, Option(help="AdamW's, in both runs.")] = 5e-5,
    seed: Annotated[int, Option(help="It decides the split, the order and the dropout.")] = 0,
    attn_implementation: flags.Attention = None,
    dtype: flags.Dtype = "float32",
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Train briefly with packing off and then on, and report speed and loss."""
    from batchspec.data.manifest import input_hash
    from batchspec.data.readers.finding.inputs import find_files
    from batchspec.data.writers.output import drafting
    from batchspec.fast import TokenStore
    from batchspec.spec.errors import require
    from batchspec.spec.options.checks import check_choice
    from batchspec.train.experiments.ab import Settings, compare
    from batchspec.train.experiments.ab_report import own_report, summary, write_report
    from batchspec.train.model.loading import DTYPES, load_model

    settings = Settings(
        model=model,
        max_length=max_length,
        examples=examples,
        held_out=held_out,
        batch_size=batch_size,
        learning_rate=learning_rate,
        dtype=check_choice("dtype", dtype, DTYPES, None),
        seed=seed,
    )
    require("matplotlib.figure", "plot")
    reading = replace(reading, tokenizer=reading.tokenizer or model)
    found = find_files(inputs, reading.split, flags.read_storage_options(reading.storage_options))
    with (
        drafting(output, found.statuses(), overwrite, own_report) as work,
        reading.open(inputs, sample=examples + held_out) as job,
    ):
        job.require_documents()
        loaded = load_model(model, attn_implementation=attn_implementation, device=device)
        used = {"device": str(loaded.device), "attn_implementation": loaded.config._attn_implementation}
        report = compare(loaded, TokenStore(job.corpus.table), settings, job.progress)
        report |= {"settings": asdict(settings) | used, "input_hash": input_hash(job.digests())}
        write_report(work / "draft", report)
    if json:
        show_json(report)
    else:
        say(f"{summary(report)}\nWrote the report to {output}.")
        show_notes(job.notes())
