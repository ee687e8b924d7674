"""From a checkpoint and a step to that step's documents."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchspec.data.library import read
from batchspec.data.remote import urls
from batchspec.fast import DDSampler, MixedSampler, PackedSampler, Rows, TokenStore
from batchspec.fast.chats.encoding import AnyTokenizer, Tokenizing
from batchspec.fast.feed.position import same_tokens
from batchspec.fast.feed.sampled import StoreSampler, trees_or_store
from batchspec.fast.storage.origins import Whereabouts
from batchspec.spec import BatchSpecWarning, InputError, OptionError, StateError, states
from batchspec.spec.errors import require
from batchspec.spec.options.checks import check_integer
from batchspec.spec.shapes import JsonObject

_STATE_FILE = "batchspec_state.json"
_THE_RUNS_DATA = "Give the data that the run had."

_Decoder = Callable[[list[int]], str]


class LocatedPiece(NamedTuple):
    """The part of one document that a step held.

    Attributes:
        row: Its row in the global step, from 0.
        source: The name of its source. Data that has no name is ``"data"``.
        document: The document's number in that source, from 0.
        start: Where the piece begins in the document.
        length: Its number of tokens.
        file: The input file that the document was made from. None unless ``data.read`` gave the store.
        unit: What `record` counts: ``"line"``, ``"row"`` or ``"entry"``.
        record: Its number in that file, from 1.
        tokens: Its tokens.
        text: Those tokens decoded, special ones included. None if no tokenizer is known.
    """

    row: int
    source: str
    document: int
    start: int
    length: int
    file: str | None
    unit: str | None
    record: int | None
    tokens: list[int]
    text: str | None


def locate(
    checkpoint: "str | os.PathLike[str] | Mapping[str, Any]",
    step: int,
    data: object = None,
    *,
    tokenizer: "AnyTokenizer | None" = None,
    text: bool = True,
    storage_options: urls.StorageOptions | None = None,
) -> list[LocatedPiece]:
    """The pieces of one step of a run, on all ranks together. It may be a step that was skipped, or is yet to come.

    Args:
        checkpoint: A trainer's checkpoint folder, here or at a URL. Or what `Feed.plan_dict` or `Feed.state_dict`
            gave, as a dict or a JSON file. A state does not say where the data lies, nor what comes after it.
        step: The number that a trainer logs as ``batchspec/step``: from 0, and on through the epochs.
        data: The run's data, unless it is in stores of ``batchspec tokenize`` that have not moved. Give a store, a
            tokenized data set or the inputs of `read`. For several sources, give a dict of those by name.
        tokenizer: What decodes the tokens, and reads `data` if that is text. By default, the one that made each store.
        text: Whether to decode the tokens.
        storage_options: As in `read`.
    """
    step, plan = check_integer("step", step, "STEP-1", low=0), _read_plan(checkpoint, storage_options)
    reading = partial(read, tokenizer=tokenizer, storage_options=storage_options)
    stores = _open_sources(plan, data, reading)
    sampler = _sampler_of(plan, stores)
    rows = _rows_at(sampler, step, plan)

    names = [source.name for source in sampler.identities]
    firsts = np.cumsum([0, *(source.documents or 0 for source in sampler.identities[:-1])])
    decoder_of, pieces = cache(_load_decoder), []
    given = _load_decoder(tokenizer) if text and tokenizer is not None else None
    for row, listed in enumerate(rows):
        for number, start, length in listed:
            source = int(np.searchsorted(firsts, number, side="right")) - 1
            store, document = stores[names[source]], number - int(firsts[source])
            file, unit, record, made_by = store.origin(document) or (None, None, None, None)
            decode = given or (decoder_of(made_by) if text and made_by else None)
            tokens = _tokens_of(store, document)[start : start + length]
            decoded = None if decode is None else decode(tokens)
            pieces.append(
                LocatedPiece(row, names[source], document, start, length, file, unit, record, tokens, decoded)
            )
    return pieces


def _read_plan(checkpoint: object, storage_options: urls.StorageOptions | None) -> JsonObject:
    saved, name = checkpoint, "the checkpoint"
    if isinstance(checkpoint, str | os.PathLike):
        place = urls.locate(checkpoint, storage_options)
        name = str(place)
        is_file = place.is_file() if isinstance(place, Path) else place.name.endswith(".json")
        saved = _read_json(place if is_file else place / _STATE_FILE)
    if isinstance(saved, Mapping) and "run" in saved:  # A trainer wrote it.
        saved = saved.get("plan")
    if (
        not isinstance(saved, Mapping)
        or saved.get("format") != states.STATE_FORMAT
        or not saved.get("sources")
    ):
        raise StateError(
            f"{name} holds no plan of a run. Give a checkpoint of use_packing or use_decomposition, or what "
            "Feed.plan_dict returned. A stream has none. If an earlier release wrote it, resume and save once.",
            "STEP-3",
        )
    try:
        states.arguments_of(saved)
        if all(source is None or states.SourceIdentity(**source) for source in saved["sources"]):
            return dict(saved)
    except (LookupError, TypeError, ValueError):
        pass
    raise states.damaged()


def _read_json(place: urls.Location) -> object:
    content = None
    if not isinstance(place, Path):
        content = place.read()
    elif place.is_file():
        content = place.read_bytes()
    if content is None:
        raise InputError(f"{place} does not exist. Give a checkpoint's folder, such as out/checkpoint-500.")
    try:
        return json.loads(content)
    except ValueError:
        raise InputError(
            f"{place} is not JSON. Give a checkpoint's folder, or an earlier checkpoint."
        ) from None


def _open_sources(
    plan: JsonObject, data: object, reading: Callable[[Any], TokenStore]
) -> dict[str, TokenStore]:
    """The store of each source that the plan describes, once it is known to hold the run's tokens."""
    counts = {source["name"]: source["documents"] for source in plan["sources"] if source is not None}
    names = ", ".join(map(repr, counts))
    if data is not None and not isinstance(data, Mapping) and len(counts) > 1:
        raise InputError(f"the run has the sources {names}. Give the data of each under its name.", "MIX-1")
    given = data if isinstance(data, Mapping) else {} if data is None else dict.fromkeys(counts, data)
    if "next_step" not in plan and (strange := given.keys() - counts.keys()):
        raise InputError(f"the run has no source {min(map(repr, strange))}. It has {names}.", "MIX-1")
    stores = {}
    for name, count in counts.items():
        known = Whereabouts(**plan.get("stores", {}).get(name, {"folders": []}))
        if name not in given and not known.folders:
            inputs = " ".join(f"{source}=INPUT" for source in counts)
            raise InputError(
                f"the checkpoint does not say where source {name!r} lies. Give the run's data too: as {inputs} in the "
                "command, with --tokenizer for files of text, or as data in Python."
            )
        try:
            store = _as_store(given.get(name, known.folders), reading)
        except InputError as error:
            if name not in given:
                error.add_note(
                    f"If the store has moved, give its place as {name}=INPUT, or as data in Python."
                )
            elif "--" in str(error):
                error.add_note(
                    "locate takes no option of reading but the tokenizer. Read the files with data.read, as the run "
                    "did, and give that store to data.locate."
                )
            raise
        kept = [np.arange(*run) for run in known.kept or ()]
        if kept and len(store) > sum(map(len, kept)) and len(store) > max(run[-1] for run in kept):
            store = store.take_examples(np.concatenate(kept))
        if count not in (None, len(store)):
            raise InputError(
                f"source {name!r} had {count:,} documents, and this data has {len(store):,}. {_THE_RUNS_DATA}"
            )
        if not same_tokens(plan.get("data", {}).get(name, {}), store, range(len(store))):
            raise InputError(f"source {name!r} had other tokens than this data has. {_THE_RUNS_DATA}")
        stores[name] = store
    return stores


def _as_store(data: object, reading: Callable[[Any], TokenStore]) -> TokenStore:
    if isinstance(data, TokenStore):
        return data
    if isinstance(data, pa.Table) or hasattr(data, "column_names"):
        return TokenStore.from_arrow(data)
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return TokenStore.from_examples(data)
    return reading(data)


def _sampler_of(plan: JsonObject, stores: Mapping[str, TokenStore]) -> StoreSampler:
    """Only a trainer notes how it found its trees. The sources' digests tell which way it was."""
    saved = [source and states.SourceIdentity(**source) for source in plan["sources"]]
    ways = [False] if plan["sampler"] == "DDSampler" else [plan.get("share", False), False, None, True]
    for share in dict.fromkeys(ways):
        sampler = _build(plan, {name: trees_or_store(store, share) for name, store in stores.items()})
        other = [before.name for before, now in zip(saved, sampler.identities) if before and before != now]
        if not other:
            return sampler
    raise InputError(
        f"the documents of source {other[0]!r} had other lengths than this data has. {_THE_RUNS_DATA}"
    )


def _build(plan: JsonObject, sources: Mapping[str, Any]) -> StoreSampler:
    arguments, [first, *_] = states.arguments_of(plan), sources.values()
    if plan["sampler"] == "PackedSampler":
        arguments.setdefault("strategy", "bfd")  # The run has chosen its cut.
        return PackedSampler(first, **arguments)
    if plan["sampler"] == "DDSampler":
        arguments["fill_in"], is_named = True, plan["sources"][0]["documents"] is not None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchSpecWarning)  # The run has been warned of its weights.
            return DDSampler(sources if is_named else first, **arguments)
    if plan["sampler"] != "MixedSampler":
        raise StateError("the steps of a stream cannot be located, since it has no plan.", "STEP-11")
    if not arguments["steps"]:
        raise _not_told(0)
    # A state leaves out the sources that were not drawn yet. They only have to keep their places.
    names = [
        f"unused source {at}" if source is None else source["name"]
        for at, source in enumerate(plan["sources"])
    ]
    return MixedSampler({name: sources.get(name, [1]) for name in names}, **arguments)


def _not_told(step: int) -> OptionError:
    return OptionError(
        f"this state does not tell what step {step} holds. Give a checkpoint, or what Feed.plan_dict returns.",
        "STEP-3",
    )


def _rows_at(sampler: StoreSampler, step: int, plan: JsonObject) -> Rows:
    epoch, within = divmod(step, sampler.num_steps)
    # A state has no later stages, and does not say whether an epoch ends with a short step.
    has_short_step = isinstance(sampler, PackedSampler) and not all(sampler.step(sampler.num_steps - 1))
    if "next_step" in plan and (
        (isinstance(sampler, MixedSampler) and epoch) or (has_short_step and step >= sampler.num_steps - 1)
    ):
        raise _not_told(step)
    if isinstance(sampler, MixedSampler) and epoch:
        raise OptionError(
            f"there is no step {step}. The run's steps are 0 to {sampler.num_steps - 1}.", "STEP-1"
        )
    sampler.set_epoch(epoch)
    return sampler.step(within)


def _tokens_of(store: TokenStore, document: int) -> list[int]:
    tokens: list[int] = store.read_value("input_ids", document)
    if "attention_mask" not in store.present_columns():
        return tokens
    return [token for token, is_real in zip(tokens, store.read_value("attention_mask", document)) if is_real]


def _load_decoder(tokenizer: AnyTokenizer) -> _Decoder:
    """A saved ``tokenizer.json`` is read without transformers, which takes seconds to import."""
    if isinstance(tokenizer, str | os.PathLike) and (saved := Path(tokenizer, "tokenizer.json")).is_file():
        try:
            loaded = require("tokenizers", "tokenizers").Tokenizer.from_file(str(saved))
        except ImportError:
            raise
        except Exception as error:  # The Rust library raises a bare Exception.
            raise OptionError(f"the tokenizer {saved} cannot be loaded: {error}. Name another.") from None
    else:
        loaded = Tokenizing(tokenizer=tokenizer).load()
    return partial(loaded.decode, skip_special_tokens=False)
