"""The arguments and flags that several commands take."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast, get_args

from typer import Argument, Option

from batchspec.cli.terminal import progress_bars
from batchspec.spec import OptionError
from batchspec.spec.strategies import STRATEGIES

if TYPE_CHECKING:
    from batchspec.data.jobs.job import Job, Running
    from batchspec.data.jobs.shards import Target
    from batchspec.data.readers.corpus import ReadOptions
    from batchspec.data.remote.urls import Location as Location
else:
    Location = Any  # Typer takes no union.


class _GivenLocation(NamedTuple):
    """A path or a URL as it was typed. `locating` turns it into one or the other."""

    text: str


def location(text: str, **more: Any) -> Any:
    """A flag that takes a path or a URL."""
    return Option(help=text, metavar="PATH", parser=lambda given: _GivenLocation(str(given)), **more)


Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="Files, folders or globs, here or at URLs, or - for standard input.",
        show_default=False,
    ),
]
MaxLength = Annotated[int, Option(help="The most tokens in a row.")]
TruncationMode = Annotated[str, Option(help="The end of a long document to keep: keep_start or keep_end.")]
Strategy = Annotated[str, Option(help=f"One of {', '.join(STRATEGIES)}.")]
Overlong = Annotated[
    str, Option(help="What to do with a document longer than --max-length: cut, drop or error.")
]
OptionalTruncationMode = Annotated[str | None, get_args(TruncationMode)[1]]
OptionalStrategy = Annotated[str | None, get_args(Strategy)[1]]
OptionalOverlong = Annotated[str | None, get_args(Overlong)[1]]
Format = Annotated[str | None, Option("--format", help="A folder's shards: arrow (the default) or parquet.")]
ShardTokens = Annotated[int | None, Option(help="About how many tokens go in a shard. The default is 2^28.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if batchspec wrote it.")]
Plot = Annotated[Location | None, location("Draw a picture into this .png, .svg or .pdf file.")]
Attention = Annotated[
    str | None, Option(help="Such as eager, sdpa or flash_attention_2. By default the model's own.")
]
Dtype = Annotated[str, Option(help="float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="A torch device. By default cuda, if there is one.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
StorageOptions = Annotated[
    str | None, Option(metavar="JSON", help="What fsspec needs to reach the URLs, such as an endpoint.")
]


def read_storage_options(text: str | None) -> dict[str, Any]:
    try:
        options = json.loads(text or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):  # It may hold a key, so it is not shown.
        raise OptionError("""--storage-options is not a JSON object. Give one such as '{"anon": true}'.""")
    return options


def locating(command: Callable[..., None]) -> Callable[..., None]:
    """Before the command begins, make a path or a URL of each flag that takes either."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, value in values.items():
            if isinstance(value, _GivenLocation):
                from batchspec.data.remote.urls import locate

                values[name] = locate(value.text, read_storage_options(values.get("storage_options")))
        command(**values)

    return run


def _reading(text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Reading", **more)


@dataclass
class Reading:
    """The flags of every command that reads a corpus."""

    tokenizer: Annotated[
        str | None, _reading("Tokenize text with this tokenizer.", metavar="NAME_OR_PATH")
    ] = None
    eos_token: Annotated[str | None, _reading("The end token, if not the tokenizer's own.")] = None
    text_column: Annotated[str | None, _reading("The column to tokenize, if it has an unusual name.")] = None
    rename: Annotated[
        list[str] | None,
        _reading("Read a key or a role under another name. May be repeated.", metavar="OLD=NEW"),
    ] = None
    sample_by: Annotated[
        str | None,
        _reading("Of plain text, what one document is: document (the whole file), paragraph or line."),
    ] = None
    chat_template: Annotated[
        Location | None,
        location("A file with a chat template, if not the tokenizer's own.", rich_help_panel="Reading"),
    ] = None
    assistant_only_loss: Annotated[bool, _reading("Of messages, only the assistant's are targets.")] = True
    whole_chats: Annotated[
        bool,
        _reading(
            "Keep each chat one document, even if the template then leaves out reasoning.", "--whole-chats"
        ),
    ] = False
    cut_turns: Annotated[
        str | None, _reading("Cut chats to --max-length between exchanges: keep_start, keep_end or split.")
    ] = None
    columns: Annotated[
        list[str] | None,
        _reading("Of tokenized rows, keep only input_ids and this column. May be repeated.", "--column"),
    ] = None
    skip_bad_rows: Annotated[bool, _reading("Pass over broken rows, and count them.", "--skip-bad-rows")] = (
        False
    )
    separator_id: Annotated[
        int | None, _reading("The token between the documents of token files that have no index.")
    ] = None
    token_type: Annotated[
        str | None, _reading("The type of the tokens in files that do not state it, such as uint16.")
    ] = None
    split: Annotated[
        str | None, _reading("Of inputs that hold several splits, the one to read, such as train, or all.")
    ] = None
    storage_options: StorageOptions = None
    engine: Annotated[str, _reading("Where the work runs: local or ray.")] = "local"
    ray_address: Annotated[
        str | None, _reading("The Ray cluster to join. By default one is started here.")
    ] = None
    workers: Annotated[
        int | None, _reading("The number of Ray workers. By default one for each processor.")
    ] = None

    max_length: int | None = None  # The command's own flag.

    @contextmanager
    def open(
        self,
        inputs: list[str],
        target: "Target | None" = None,
        sample: int | None = None,
        head: int | None = None,
    ) -> Iterator["Job"]:
        """Read the inputs, showing progress."""
        with self.open_each([inputs], target, sample, head) as (job,):
            yield job

    @contextmanager
    def open_each(
        self,
        groups: list[list[str]],
        target: "Target | None" = None,
        sample: int | None = None,
        head: int | None = None,
    ) -> Iterator[list["Job"]]:
        """Read each group of inputs as a corpus of its own."""
        from batchspec.data.jobs.job import open_jobs

        options = self.options(sample, head)
        with self.running() as running, open_jobs(groups, options, running, target) as jobs:
            yield jobs

    def options(self, sample: int | None = None, head: int | None = None) -> "ReadOptions":
        from batchspec.data.readers.corpus import ReadOptions
        from batchspec.fast.chats.encoding import Tokenizing

        tokenizing = None
        if self.tokenizer is not None:
            tokenizing = Tokenizing(
                tokenizer=self.tokenizer,
                eos_token=self.eos_token,
                text_column=self.text_column,
                chat_template=None if self.chat_template is None else _read_text(self.chat_template),
                assistant_only_loss=self.assistant_only_loss,
                whole_chats=self.whole_chats,
                cut_turns=cast(Any, self.cut_turns),
                cut_length=None if self.cut_turns is None else self.max_length,
            )
        elif self.eos_token or self.text_column or self.chat_template or self.whole_chats or self.cut_turns:
            raise OptionError(
                "--eos-token, --text-column, --chat-template, --whole-chats and --cut-turns need --tokenizer."
            )
        return ReadOptions(
            tokenizing=tokenizing,
            rename=None if self.rename is None else _as_names(self.rename),
            sample_by=cast(Any, self.sample_by),
            columns=self.columns,
            skip_bad_rows=self.skip_bad_rows,
            separator_id=self.separator_id,
            token_type=cast(Any, self.token_type),
            split=self.split,
            storage_options=read_storage_options(self.storage_options),
            sample=sample,
            head=head,
        )

    @contextmanager
    def running(self) -> Iterator["Running"]:
        from batchspec.data.jobs.job import Running

        with progress_bars() as progress:
            yield Running(
                engine=self.engine, ray_address=self.ray_address, workers=self.workers, progress=progress
            )


def _read_text(file: Location) -> str:
    from batchspec.data.writers.copies import local_copy

    with local_copy(file) as path:
        return path.read_text("utf-8-sig", "replace")


def _as_names(pairs: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in pairs:
        old, _, new = pair.rpartition("=")
        if not old or not new or names.setdefault(old, new) != new:
            raise OptionError(
                f"--rename {pair} cannot be used. Write OLD=NEW, and give each old name one new one."
            )
    return names


def reads_corpus(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `Reading`. It receives them as its first argument."""
    particular = list(inspect.signature(command).parameters.values())[1:]
    shared = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(Reading).parameters.values()
        if parameter.name != "max_length"
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = {parameter.name: values.pop(parameter.name) for parameter in shared}
        length = values.get("max_length")
        command(Reading(**given, max_length=length if isinstance(length, int) else None), **values)

    run.__signature__ = inspect.Signature(particular + shared)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in particular + shared}
    return run
