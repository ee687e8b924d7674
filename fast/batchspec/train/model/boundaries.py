"""Reading the layout of a packed batch, and refusing boundaries that disagree with it."""

import numpy as np
import torch
from torch import Tensor

from batchspec.spec import InputError
from batchspec.spec.shapes import Batch, GivenBatch
from batchspec.train.model.layout import NO_PARENT, Forest
from batchspec.train.upstream.transformers import CACHE_ARGUMENTS

BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
TREE_KEYS = ("tree_ids", "run_lengths", "run_parents")
_FROM_ONE_SOURCE = "Derive them all from the same lengths, as batchspec's collators do."
_MASK_IN_THE_WAY = (
    "the batch is packed but has an attention_mask, under which its documents would see each other. "
    "Remove the mask."
)
_CACHE_IN_THE_WAY = (
    "the batch is packed but has a cache, in which its documents would see each other. Leave the cache out."
)


@torch.compiler.disable
def read_trees(batch: Batch, tokens: Tensor) -> Forest:
    """The forest of a batch of packed trees. Its keys are taken out of the batch."""
    obstacle = _obstacle(batch)
    if obstacle is not None:
        raise InputError(obstacle, "COLL-7")
    lengths, parents = (np.array(batch.pop(key, ()), np.int64) for key in ("run_lengths", "run_parents"))
    starts = np.cumsum(lengths) - lengths
    tile_the_batch = lengths.sum() == tokens.shape[:2].numel() and lengths.min() >= 0
    if (
        not tile_the_batch
        or parents.shape != lengths.shape
        or ((parents < NO_PARENT) | (parents >= starts)).any()
    ):
        raise InputError(
            "run_lengths must add up to the batch's places, and each of run_parents must be -1 or a token of an "
            "earlier run. Pass the batch as the collator made it.",
            "COLL-7",
        )
    if batch.get("position_ids") is None:
        raise InputError(
            "a batch of trees needs its position_ids. Pass it as the collator made it.", "COLL-4"
        )
    return Forest.of(lengths, parents, tokens.device)


def read_segments(batch: GivenBatch, tokens: Tensor) -> Forest | None:
    """The segments of a packed or padding-free batch. None for any other: see `keep_apart`.

    Args:
        batch: The arguments of the model's backbone.
        tokens: Its ids or embeddings.
    """
    if _has_full_mask(batch):
        return None
    given, positions = batch.get("cu_seq_lens_q"), _text_positions(batch)
    obstacle = _obstacle(batch)
    if given is None:
        # A graph cannot branch on the positions' values.
        if positions is None or obstacle is not None or torch.compiler.is_compiling():
            return None
    elif obstacle is not None:
        raise InputError(obstacle, "COLL-7")
    if positions is None:
        raise InputError(
            f"the batch has cu_seq_lens_q but no position_ids of the text. {_FROM_ONE_SOURCE}", "COLL-4"
        )

    rows, width = tokens.shape[:2]
    if positions.shape not in ((rows, width), (1, width)):
        raise InputError(
            f"position_ids has the shape {tuple(positions.shape)}, and the tokens {(rows, width)}. "
            "Give each token one position.",
            "COLL-4",
        )
    positions = positions.expand(rows, width)
    if given is None:
        return _segments_of_positions(positions)

    given = torch.as_tensor(given)
    given_keys = given if batch.get("cu_seq_lens_k") is None else torch.as_tensor(batch["cu_seq_lens_k"])
    longest = min(int(batch.get(key) or width) for key in ("max_length_q", "max_length_k"))
    host_bounds = _checked_bounds(given, given_keys, positions, longest)
    return Forest(host_bounds.to(tokens.device), host_bounds, longest)


def _find_bounds(positions: Tensor) -> Tensor:
    """A segment begins with each row, and wherever a position does not follow on from the one before."""
    positions = positions.cpu()
    begins = torch.ones(positions.shape, dtype=torch.bool, device="cpu")
    begins[:, 1:] = positions.diff() != 1
    firsts = begins.flatten().nonzero().flatten()
    return torch.cat([firsts, firsts.new_tensor([positions.numel()])]).int()


def _segments_of_positions(positions: Tensor) -> Forest | None:
    if (positions.diff() > 0).all():
        return None  # One segment in each row is what any attention expects, even with gaps in its positions.
    bounds = _find_bounds(positions)
    return Forest(bounds.to(positions.device), bounds, int(bounds.diff().max()))


def keep_apart(batch: GivenBatch) -> Batch:
    """What to change in a batch that goes to the model's own attention, so that no documents mix there.

    transformers finds boundaries in the positions only with no mask and no cache, and otherwise ignores them.
    """
    positions = _text_positions(batch)
    if positions is None or positions.shape[1] == 1 or _has_full_mask(batch):
        return {}
    obstacle = _obstacle(batch)
    if obstacle is None:
        if not torch.compiler.is_compiling():
            return {}  # read_segments has seen that no position falls.
        if not batch.get("use_cache"):
            return {"use_cache": False}
        obstacle = _CACHE_IN_THE_WAY
    return {
        "position_ids": _without_restarts(
            batch["position_ids"], positions, batch.get("attention_mask"), obstacle
        )
    }


def _has_full_mask(batch: GivenBatch) -> bool:
    """Whether the caller has said in full what each token sees."""
    mask = batch.get("attention_mask")
    return mask is not None and getattr(mask, "ndim", None) != 2


def _text_positions(batch: GivenBatch) -> Tensor | None:
    """Of four axes, the text's is the first. Three are time, height and width, which tell no boundaries."""
    positions = batch.get("position_ids")
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if positions.ndim == 3 and len(positions) == 4 else None


def _obstacle(batch: GivenBatch) -> str | None:
    """Why the batch must not be a packed one, if anything speaks against it."""
    if batch.get("attention_mask") is not None:
        return _MASK_IN_THE_WAY
    if any(batch.get(name) is not None for name in CACHE_ARGUMENTS):
        return _CACHE_IN_THE_WAY
    return None


@torch.library.custom_op("batchspec::without_restarts", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _without_restarts(position_ids: Tensor, positions: Tensor, mask: Tensor | None, obstacle: str) -> Tensor:
    """`position_ids`, unless the text's `positions` go back to 0 among real tokens. Padding often has position 0."""
    restarts = positions[:, 1:] == 0
    if mask is not None and mask.shape[1] >= positions.shape[1]:
        real = mask[:, -positions.shape[1] :].to(positions.device) != 0
        restarts = restarts & real[:, 1:] & real[:, :-1]
    if restarts.any():
        raise InputError(obstacle, "COLL-7")
    return position_ids.clone()


@_without_restarts.register_fake
def _positions_shape(position_ids: Tensor, *_: object) -> Tensor:
    return torch.empty_like(position_ids)


# An operator, so that torch.compile keeps this check of values inside one graph.
@torch.library.custom_op("batchspec::checked_bounds", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _checked_bounds(given: Tensor, given_keys: Tensor, positions: Tensor, longest: int) -> Tensor:
    """The given bounds, on the host. Empty segments are allowed: TRL adds some at the end."""
    expected = _find_bounds(positions)
    bounds = given.to("cpu", torch.int32, copy=True)
    if bounds.ndim != 1 or not bounds.unique_consecutive().equal(expected):
        raise InputError(
            f"cu_seq_lens_q is {_shown(bounds)}, but by position_ids the bounds of the segments are "
            f"{_shown(expected)}. {_FROM_ONE_SOURCE}",
            "COLL-6",
        )
    if given_keys is not given and not given_keys.to("cpu", torch.int32).equal(bounds):
        raise InputError(f"cu_seq_lens_k differs from cu_seq_lens_q. {_FROM_ONE_SOURCE}", "COLL-6")
    if longest < bounds.diff().max():
        raise InputError(
            f"max_length_q or max_length_k is {longest}, but a segment has {int(bounds.diff().max())} tokens. "
            f"{_FROM_ONE_SOURCE}",
            "COLL-6",
        )
    return bounds


@_checked_bounds.register_fake
def _checked_bounds_shape(given: Tensor, given_keys: Tensor, positions: Tensor, longest: int) -> Tensor:
    return torch.empty(given.shape, dtype=torch.int32, device="cpu")


def _shown(bounds: Tensor) -> str:
    values = bounds.flatten().tolist()
    return str(values) if len(values) <= 12 else f"{str(values[:11])[:-1]}, ..., {values[-1]}]"
