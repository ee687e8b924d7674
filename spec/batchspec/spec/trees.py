"""The words of the refusals of packed trees, and the limit of SHARE-4."""

import reprlib
from collections.abc import Collection

from batchspec.spec.errors import InputError, OptionError
from batchspec.spec.options.checks import check_flag
from batchspec.spec.options.packing import PackingOptions

LEAST_PART = 16
"""SHARE-4: a shared prefix counts if it is at least one in so many tokens of the shorter document."""

_NOT_PLAIN = ("seq_lengths", "image_spans")


def looks_for_trees(share: bool | None, keys: Collection[str]) -> bool:
    """SHARE-4: whether examples with these keys are compared at all."""
    is_plain = "input_ids" in keys and not any(key in keys for key in _NOT_PLAIN)
    if share is None:
        return is_plain and "prefix_group" in keys
    if check_flag("share", share, "SHARE-4") and not is_plain:
        raise _not_plain()
    return share


def _not_plain() -> InputError:
    return InputError(
        "trees are made of plain documents, which have input_ids and no seq_lengths or image_spans. Use the "
        "lengths of such examples, and not their trees.",
        "SHARE-4",
    )


def bad_group(example: int, value: object) -> InputError:
    return InputError(
        f"example {example} has {reprlib.repr(value)} as its 'prefix_group'. Give it one integer.", "SHARE-4"
    )


def check_packing(options: PackingOptions, has_images: bool) -> None:
    """SHARE-6: refuse what would divide a tree, or pad inside it."""
    for is_given, option in (
        (options.strategy == "wrapped", "strategy='wrapped'"),
        (options.segment_multiple is not None, "segment_multiple"),
        (has_images, "images"),
    ):
        if is_given:
            raise OptionError(f"trees do not go with {option}. Leave it out, or pass share=False.", "SHARE-6")


def check_collation(
    keys: Collection[str], extra_columns: Collection[str], segment_multiple: int | None
) -> None:
    """SHARE-7: a token that is stored once cannot hold a value for each of its documents."""
    if any(key in keys for key in _NOT_PLAIN):
        raise _not_plain()
    if extra_columns or segment_multiple is not None:
        raise OptionError(
            "a batch of trees has no extra_columns and no segment_multiple. Leave them out, or pass share=False.",
            "SHARE-7",
        )


def row_too_long(tokens: int, max_length: int) -> InputError:
    return InputError(
        f"a row of trees has {tokens} tokens, past max_length={max_length}. Make the sampler from the trees of this "
        "store, with the collator's max_length.",
        "SHARE-7",
    )


def not_one_for_each_piece() -> InputError:
    return InputError("the rows' shared must hold one integer of 0 or more for each piece.", "SHARE-7")


def groups_beside_a_store() -> OptionError:
    return OptionError(
        "a store's trees are found from its tokens. Leave out groups and prompt_lengths, or pass store.lengths.",
        "MICRO-8",
    )
