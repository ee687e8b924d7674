"""SHARE-7, SHARE-8: from the flat batch of some pieces to the batch of their trees."""

import numpy as np

from batchspec.fast.collation.composer import Draft
from batchspec.fast.core.lengths import offsets_of
from batchspec.fast.core.rows import Rows
from batchspec.fast.core.trees import stored_tokens
from batchspec.fast.kernels import Ints
from batchspec.fast.kernels import trees as kernels
from batchspec.fast.kernels.layout import SHARED, TOKENS_OUT
from batchspec.spec import trees
from batchspec.spec.columns import IGNORE
from batchspec.spec.options.collation import CollatorOptions


def grow_trees(flat: Draft, rows: Rows, claimed: Ints, options: CollatorOptions) -> Draft:
    """`flat` has the pieces of `rows` in one row on the host, with their ``loss_weights``."""
    ids, labels, weights = (flat.batch[key][0] for key in ("input_ids", "labels", "loss_weights"))
    verdicts = flat.layout.verdicts
    lengths = verdicts[TOKENS_OUT].copy()
    bounds, shared = offsets_of(lengths), claimed.copy()
    shared[rows.offsets[rows.offsets < len(shared)]] = 0
    kernels.confirm_shared(ids, labels, bounds, shared)
    stored = stored_tokens(lengths, shared)
    verdicts[TOKENS_OUT], verdicts[SHARED] = stored, lengths - stored

    begins = offsets_of(stored)
    used = np.diff(begins[rows.offsets])
    if options.max_length is not None and used.max() > options.max_length:
        raise trees.row_too_long(int(used[np.argmax(used > options.max_length)]), options.max_length)
    offsets = rows.offsets[[0, -1]] if options.padding_free else rows.offsets
    used = np.diff(begins[offsets])
    least = 2 if not len(stored) and options.max_length != 1 else 1  # COLL-22
    width = max(least, int(used.max()))
    width += -width % (options.pad_to_multiple_of or 1)
    shape = len(used), width
    places = begins[:-1] + np.repeat(np.arange(len(used)) * width - begins[offsets[:-1]], np.diff(offsets))

    batch = {
        "tree_ids": np.full(shape, options.pad_token_id),
        "position_ids": np.arange(width)
        - used[:, None],  # Those of the padding. The runs overwrite the others.
        "labels": np.full(shape, IGNORE),
        "loss_weights": np.zeros(shape, np.float32),
    }
    tree_ids, positions, tree_labels, tree_weights = (values.reshape(-1) for values in batch.values())
    parents = np.empty_like(stored)
    kernels.write_trees(
        (ids, labels, weights),
        (bounds, shared, stored, places),
        (tree_ids, positions, tree_labels, tree_weights),
        parents,
        np.empty(lengths.max(initial=0), np.int64),
    )
    run_lengths = np.insert(stored, offsets[1:], width - used)
    run_parents = np.insert(parents, offsets[1:], kernels.NO_PARENT)
    runs = {
        "run_lengths": run_lengths[run_lengths > 0].tolist(),
        "run_parents": run_parents[run_lengths > 0].tolist(),
    }
    return Draft({**batch, **runs, "use_cache": False}, flat.layout._replace(shape=shape))
