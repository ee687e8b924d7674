"""``batchspec pack``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import progress_bars, say, show_json, show_ledger
from batchspec.spec.options import STRATEGIES, PackingOptions


def pack(
    inputs: flags.Inputs,
    max_length: flags.MaxLength,
    output: Annotated[Path, Option(help="The Parquet file to write.")],
    strategy: Annotated[str, Option(help=f"One of {', '.join(STRATEGIES)}.")] = "bfd",
    truncation_mode: flags.TruncationMode = "keep_start",
    window: Annotated[int | None, Option(help="Pack each run of this many documents apart.")] = None,
    untrainable: Annotated[
        str, Option(help="What to do with a document that has no target left: keep, drop or error.")
    ] = "keep",
    write_seq_lengths: Annotated[
        bool, Option("--write-seq-lengths", help="Record the boundaries under wrapped too.")
    ] = False,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
    tokenizer: flags.Tokenizer = None,
    eos_token: flags.EosToken = None,
    text_column: flags.TextColumn = None,
    columns: flags.Columns = None,
) -> None:
    """Pack documents into rows of at most --max-length tokens."""
    options = PackingOptions(max_length, strategy, truncation_mode, window)

    from batchspec.data.corpus import ReadOptions
    from batchspec.data.pack import pack_files
    from batchspec.fast.packer import Packer

    reading = ReadOptions(tokenizer=tokenizer, eos_token=eos_token, text_column=text_column, columns=columns)
    with progress_bars() as progress:
        packed = pack_files(
            inputs,
            output,
            Packer(options, write_seq_lengths, untrainable),
            reading,
            overwrite=overwrite,
            progress=progress,
        )
    ledger = packed.ledger
    if json:
        show_json(
            {
                "output": str(output),
                "rows": packed.rows,
                "fill": ledger.fill,
                "columns": packed.columns,
                "columns_left_out": packed.left_out,
                "ledger": ledger.to_dict(),
            }
        )
        return
    say(f"Wrote {packed.rows:,} rows of at most {max_length:,} tokens to {output}. Fill: {ledger.fill:.2%}.")
    show_ledger(ledger)
    if packed.left_out:
        say(f"Columns left out: {', '.join(map(repr, packed.left_out))}.")
    if "truncated" in ledger.dropped:
        say("Long documents were cut. To keep every token, use --strategy bfd_split.")
    if ledger.untrainable and untrainable == "keep":
        say("Some documents have no target. To leave them out, use --untrainable drop.")
