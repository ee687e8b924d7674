"""The arguments and flags that several commands take."""

from typing import Annotated

from typer import Argument, Option

_READING = "Reading"

Inputs = Annotated[list[str], Argument(metavar="INPUT...", help="JSON Lines or Parquet files.")]
Tokenizer = Annotated[
    str | None,
    Option(metavar="NAME_OR_PATH", help="Tokenize text with this tokenizer.", rich_help_panel=_READING),
]
EosToken = Annotated[
    str | None, Option(help="The end token, if not the tokenizer's own.", rich_help_panel=_READING)
]
TextColumn = Annotated[
    str | None, Option(help="The column to tokenize, if not 'text'.", rich_help_panel=_READING)
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        help="Keep only input_ids and this per-token column. May be repeated.",
        rich_help_panel=_READING,
    ),
]
MaxLength = Annotated[int, Option(help="The most tokens in a row.")]
TruncationMode = Annotated[str, Option(help="The end of a long document to keep: keep_start or keep_end.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
