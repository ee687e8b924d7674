"""The words for malformed input, and for options that the data cannot meet.

Each back end finds a fault by its own means, and reports it from here.
"""

import reprlib
from collections.abc import Collection, Iterable

from batchspec.spec.errors import InputError, OptionError, UntrainableError

MAX_TOKENS = 2**62
"""The most tokens in one input, so that every count and offset fits 64 bits."""


def not_lengths(lengths: object) -> InputError:
    return InputError(
        f"lengths is {reprlib.repr(lengths)}. Pass a flat sequence with one integer for each document.",
        "PACK-12",
    )


def bad_length(document: int, value: object) -> InputError:
    return InputError(
        f"document {document} has length {reprlib.repr(value)}. A length is a count of tokens: "
        "pass an integer of 0 or more.",
        "PACK-12",
    )


def too_many_tokens() -> InputError:
    return InputError("the lengths add up to more than 2^62 tokens. Check that they are lengths.", "PACK-12")


def missing_column(name: str, present: Iterable[str], rule: str = "PACK-12") -> InputError:
    listed = ", ".join(map(repr, present)) or "none"
    return InputError(
        f"there is no column {name!r}. The columns present are: {listed}. Add it, or rename one.", rule
    )


def not_a_list(document: int, column: str, value: object, rule: str = "PACK-12") -> InputError:
    for_text = " To tokenize text, use batchspec.data.tokenize." if isinstance(value, str) else ""
    return InputError(
        f"example {document} has {reprlib.repr(value)} as its {column!r}. Give it a flat list with one "
        f"number for each token, or remove the column.{for_text}",
        rule,
    )


def null_token(document: int, column: str, position: int, rule: str = "PACK-12") -> InputError:
    return InputError(
        f"example {document} has a null at position {position} of {column!r}. "
        "Tokenize it again, or filter it out.",
        rule,
    )


def unequal_lengths(
    document: int, first: tuple[str, int], other: tuple[str, int], rule: str = "PACK-12"
) -> InputError:
    return InputError(
        f"example {document} has {first[1]} values in {first[0]!r} but {other[1]} in {other[0]!r}. "
        "Per-token columns need equal lengths: mend the example, or remove the column.",
        rule,
    )


def unequal_documents(first: tuple[str, int], other: tuple[str, int]) -> InputError:
    return InputError(
        f"{first[0]!r} has {first[1]} examples but {other[0]!r} has {other[1]}. "
        "Give every column one list for each example.",
        "PACK-12",
    )


def bad_piece(piece: object, documents: int) -> InputError:
    return InputError(
        f"the piece {piece} (document, start, length) is outside the data, which has {documents} documents. "
        "Plan from the lengths of the same data that you gather.",
        "PACK-12",
    )


def already_packed() -> InputError:
    return InputError(
        "the data has a 'seq_lengths' column, so it is packed already, and packing it again would merge "
        "its documents. Pack the original data.",
        "PACK-13",
    )


def empty_batch() -> InputError:
    return InputError("the batch has no examples. Check the sampler, and any filter before it.", "COLL-14")


def not_an_example(example: int, value: object) -> InputError:
    return InputError(
        f"example {example} is {reprlib.repr(value)}. Pass a list of dicts, such as {{'input_ids': [1, 2]}}.",
        "COLL-14",
    )


def key_on_some(key: str, having: int, lacking: int) -> InputError:
    return InputError(
        f"example {having} has {key!r} but example {lacking} does not. Give it to all examples, or to none.",
        "COLL-14",
    )


def bad_index(index: object, size: int) -> InputError:
    return InputError(
        f"{reprlib.repr(index)} is not an index of the store, which has {size} examples. "
        "Sample from the same data that you gather.",
        "COLL-15",
    )


def bad_number(example: int, key: str, value: object, is_truth: bool = False) -> InputError:
    wanted = "True or False" if is_truth else "one number"
    return InputError(
        f"example {example} has {reprlib.repr(value)} as its {key!r}. Give it {wanted}.", "COLL-14"
    )


def bad_segments(example: int, seq_lengths: object, tokens: int) -> InputError:
    return InputError(
        f"example {example} has seq_lengths {reprlib.repr(seq_lengths)}, but they must be integers of 0 or more "
        f"that add up to its {tokens} tokens. Do not cut or pad rows after packing them.",
        "COLL-14",
    )


def mask_with_hole(example: int) -> InputError:
    return InputError(
        f"example {example} has an attention_mask with a 0 between 1s. A mask may mark padding at either end. "
        "To keep tokens out of the loss, use labels or completion_mask.",
        "COLL-9",
    )


def unknown_mask(
    name: str, has_input_ids: bool = True, carry: str = "name it in extra_columns"
) -> InputError:
    """`carry` says how the caller lets a column pass."""
    apply = "rename it to 'completion_mask' (1 on targets) or to 'labels' (-100 on other tokens)"
    if not has_input_ids:
        apply = "move the tokens that are no targets into the prompt"
    return InputError(
        f"the column {name!r} seems to say which tokens are targets, but it is not one that is applied, so other "
        f"tokens would be trained. To apply it, {apply}. If your own loss reads it, {carry}. Otherwise remove it.",
        "COLL-20",
    )


def positions_restart(example: int, position: int) -> InputError:
    return InputError(
        f"example {example} has position_ids that start again at token {position}, so it holds several documents, "
        "which would attend to each other. Give their lengths as 'seq_lengths', or remove position_ids.",
        "COLL-21",
    )


def partial_pair(piece: object) -> InputError:
    return InputError(
        f"the piece {piece} is part of a preference example, which must stay whole. Plan with a max_length "
        "that holds the longest of store.lengths, and let the collator do the cutting.",
        "COLL-15",
    )


def bad_spans(example: int, spans: object, tokens: int) -> InputError:
    return InputError(
        f"example {example} has image_spans {reprlib.repr(spans)}. Give [start, end) pairs of integers, "
        f"in order and apart, within its {tokens} tokens.",
        "VIS-5",
    )


def image_cut(example: int, needed: int) -> InputError:
    return InputError(
        f"example {example} would lose an image, or part of one: it needs a max_length of at least {needed}. "
        "Raise max_length, use smaller images, or drop such examples first with collator.screen(dataset).",
        "VIS-3",
    )


def untrainable(
    example: int, fix: str = "drop such examples first with collator.screen(dataset)"
) -> UntrainableError:
    return UntrainableError(
        f"example {example} is untrainable: after the cut it has no target, or its two sides are equal. "
        f"Raise max_length, change truncation_mode, or {fix}.",
        "TRUNC-8",
    )


def not_plain() -> InputError:
    return InputError(
        "Dataset Decomposition needs plain documents, but the store has seq_lengths or image_spans. "
        "Decompose the data from before it was packed.",
        "DD-11",
    )


def bad_weights(example: int) -> InputError:
    return InputError(
        f"example {example} needs one number in seq_weights for each of its seq_lengths, and then no "
        "example_weight. Pack it again.",
        "COLL-19",
    )


def weights_without_boundaries() -> InputError:
    return InputError(
        "example_weight needs seq_lengths to say which tokens it belongs to. Set write_seq_lengths.",
        "COLL-19",
    )


def malformed_rows() -> InputError:
    return InputError(
        "the rows are malformed. Pass a list of rows, each a list of (document, start, length).", "PACK-12"
    )


def overlong(
    *, document: int, length: int, max_length: int, count: int, longest: int, where: str = "the data"
) -> InputError:
    others = f"the first of {count:,} such documents" if count > 1 else "the only such document"
    return InputError(
        f"document {document} has {length} tokens, above max_length={max_length}. It is {others} in {where}. "
        f"Use a max_length of at least {longest}, or set overlong to 'drop' or 'cut'.",
        "PACK-18",
    )


def too_few_rows(rows: int, rows_per_step: int, dropped: Collection[str]) -> OptionError:
    """`dropped` holds the reasons in the plan's ledger."""
    fix = (
        f"Leave out drop_last, or use a rows_per_step of at most {rows}"
        if rows
        else "Check that the data has tokens"
    )
    if "overlong" in dropped:
        fix = f"{fix}, or raise max_length" if rows else "Raise max_length"
        fix += ": overlong='drop' left out the longer documents"
    return OptionError(
        f"the data packs into {rows} rows, too few for a step of {rows_per_step}. {fix}.", "STEP-5"
    )


def too_much_asked(length: int, tokens: int, available: int, fix: str) -> OptionError:
    return OptionError(
        f"the mixture takes {tokens} tokens of length {length}, but the corpus has {available}. {fix}.",
        "DD-6",
    )


def no_full_step(
    tokens_per_step: int, taken: list[int], available: list[int], lengths: list[int]
) -> OptionError:
    most = max(taken) - max(taken) % max(lengths)
    fix = f"Use a tokens_per_step of at most {most}" if most else "Use more data, or another range of lengths"
    return OptionError(
        f"no bucket fills a step of {tokens_per_step} tokens. The mixture takes {taken} of the "
        f"{available} tokens that the lengths {lengths} have. {fix}.",
        "DD-6",
    )


def never_drawn(length: int, steps: int) -> OptionError:
    return OptionError(
        f"length {length} has {steps} steps but odds of 0, so they would never be drawn. "
        "Give it odds of 1 or more, or no tokens in the mixture.",
        "DD-8",
    )


def odds_too_large(total: int) -> OptionError:
    return OptionError(
        f"the odds add up to {total.bit_length()} bits. Keep their sum below 2^128: use smaller "
        "odds, fewer buckets, or curriculum='grow_p2'.",
        "DD-8",
    )


def document_too_long(document: int, length: int, max_tokens: int, longest: int) -> InputError:
    return InputError(
        f"document {document} has {length} tokens, above max_tokens={max_tokens}, and a document is never cut. "
        f"Use a max_tokens of at least {longest}, or leave such documents out.",
        "MICRO-2",
    )


def empty_document(document: int) -> InputError:
    return InputError(
        f"document {document} has no tokens, so a batch would hold no result for it. Leave it out.", "MICRO-1"
    )


def not_labels(groups: object) -> InputError:
    return InputError(
        f"groups is {reprlib.repr(groups)}. Pass a flat sequence with one label for each document.", "MICRO-4"
    )


def bad_label(document: int, label: object) -> InputError:
    return InputError(
        f"document {document} has {reprlib.repr(label)} as its group. Use an integer or a string.", "MICRO-4"
    )


def not_one_each(name: str, values: int, documents: int, rule: str) -> InputError:
    return InputError(f"{name} has {values} values for {documents} documents. Give one each.", rule)


def prompts_without_groups() -> OptionError:
    return OptionError("prompt_lengths needs groups, to say which documents share a prompt.", "MICRO-5")


def not_prompt_lengths(prompt_lengths: object) -> InputError:
    return InputError(
        f"prompt_lengths is {reprlib.repr(prompt_lengths)}. Pass a flat sequence with one integer of 0 or more "
        "for each document.",
        "MICRO-5",
    )


def prompt_too_long(document: int, prompt: int, length: int) -> InputError:
    return InputError(
        f"document {document} has {length} tokens, but a prompt of {prompt}. "
        "Give lengths that count the prompt and the answer together.",
        "MICRO-5",
    )


def unequal_prompts(first: int, first_prompt: int, other: int, other_prompt: int) -> InputError:
    return InputError(
        f"documents {first} and {other} are in one group, but have prompts of {first_prompt} and {other_prompt} "
        "tokens. Give each the length of the prefix that the whole group shares.",
        "MICRO-5",
    )


def wrong_result_lists(lists: int, micro_batches: int) -> InputError:
    return InputError(
        f"there are results for {lists} micro-batches, but the plan has {micro_batches}. "
        "Give those of every rank, in the plan's order.",
        "MICRO-7",
    )


def wrong_results(micro_batch: int, results: int, documents: int) -> InputError:
    return InputError(
        f"micro-batch {micro_batch} has {documents} documents but {results} results. Give one for each document.",
        "MICRO-7",
    )
