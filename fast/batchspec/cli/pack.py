"""``batchspec pack``."""

from typing import Annotated

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json, show_ledger, show_notes
from batchspec.spec import Ledger
from batchspec.spec.options.packing import PackingOptions, named_cut


@flags.reads_corpus
def pack(
    reading: flags.Reading,
    inputs: flags.Inputs,
    max_length: flags.MaxLength,
    output: Annotated[flags.Location, flags.location("A .parquet file, or a folder of shards.")],
    strategy: flags.OptionalStrategy = None,
    truncation_mode: flags.OptionalTruncationMode = None,
    overlong: flags.OptionalOverlong = None,
    window: Annotated[int | None, Option(help="Pack each run of this many documents apart.")] = None,
    segment_multiple: Annotated[
        int | None,
        Option(help="Leave room to pad each piece to a multiple of this, for context parallelism."),
    ] = None,
    untrainable: Annotated[
        str, Option(help="What to do with a document that has no target left: keep, drop or error.")
    ] = "keep",
    write_seq_lengths: Annotated[
        bool, Option("--write-seq-lengths", help="Record the boundaries under wrapped too.")
    ] = False,
    kind: flags.Format = None,
    shard_tokens: flags.ShardTokens = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Pack documents into rows of at most --max-length tokens.

    By default, bfd keeps the start of a long document. To cut more than a tenth of the tokens, name
    --strategy, --truncation-mode or --overlong.
    """
    named = named_cut(strategy, truncation_mode, overlong)
    options = PackingOptions(max_length, window=window, segment_multiple=segment_multiple, **named)

    from batchspec.data.jobs.pack import pack_corpus
    from batchspec.data.jobs.shards import choose_target
    from batchspec.fast.planning.packer import Packer

    packer = Packer(options, write_seq_lengths, untrainable)
    target = choose_target(output, kind, shard_tokens, overwrite)
    with reading.open(inputs, target) as job:
        manifest = pack_corpus(job, packer, target, named)
    ledger = Ledger(**manifest["ledger"])
    if json:
        facts = {key: manifest[key] for key in ("rows", "columns", "input_hash", "ledger")}
        show_json({"output": str(output), "fill": ledger.fill, **facts, **job.notes()})
        return
    say(
        f"Wrote {manifest['rows']:,} rows of at most {max_length:,} tokens to {output}. Fill: {ledger.fill:.2%}."
    )
    show_ledger(ledger)
    show_notes(job.notes())
    if "truncated" in ledger.dropped:
        if job.corpus.has_chats:
            say("Long chats were cut in the middle of a turn. To keep whole answers, use --cut-turns split.")
        else:
            say("Long documents were cut. To keep every token, use --strategy bfd_split.")
        say("To leave them out whole, use --overlong drop.")
    if "overlong" in ledger.dropped:
        say(f"Documents longer than {max_length:,} tokens were left out. To keep them, raise --max-length.")
    if ledger.untrainable and untrainable == "keep":
        say("Some documents have no target. To leave them out, use --untrainable drop.")
