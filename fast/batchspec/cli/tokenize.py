"""``batchspec tokenize``."""

from typing import Annotated

from typer import Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json, show_notes


@flags.reads_corpus
def tokenize(
    reading: flags.Reading,
    inputs: flags.Inputs,
    output: Annotated[flags.Location, flags.location("The folder of the store.")],
    shard_size: Annotated[str, Option(help="About how much of the input makes a shard.")] = "64MiB",
    max_length: Annotated[int | None, Option(help="The most tokens in a chat, for --cut-turns.")] = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Write the documents into a store, which opens at once and can be read from a bucket.

    If it is stopped, the same command goes on from the finished shards.
    """
    from batchspec.data.jobs.tokenize import write_store
    from batchspec.data.remote.cache import parse_size
    from batchspec.spec import OptionError

    if max_length is not None and reading.cut_turns is None:
        raise OptionError("--max-length is for --cut-turns. A store holds whole documents, so leave it out.")
    shard_bytes, options = parse_size("--shard-size", shard_size), reading.options()
    with reading.running() as running:
        manifest, notes, earlier_shards = write_store(
            inputs, output, options, running, shard_bytes, overwrite
        )
    shards, bad_rows = len(manifest["shards"]), manifest["ledger"]["bad_rows"]
    if json:
        facts = {
            key: manifest[key] for key in ("rows", "tokens", "columns", "identity", "input_hash", "ledger")
        }
        show_json(
            {"output": str(output), "shards": shards, "shards_reused": earlier_shards, **facts, **notes}
        )
        return
    say(
        f"Wrote {manifest['rows']:,} documents of {manifest['tokens']:,} tokens to {output}. Shards: {shards:,}."
    )
    if earlier_shards:
        say(f"Shards that an earlier run had finished: {earlier_shards:,}.")
    if bad_rows:
        say(f"Bad rows skipped: {bad_rows:,}.")
    show_notes(notes)
