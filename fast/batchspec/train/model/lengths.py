"""The lengths at which a model is checked."""

from typing import NamedTuple

from transformers import PreTrainedConfig

_USUAL_WIDTH = 512


class Extent(NamedTuple):
    """How large packed batches can get. None stands for no known bound.

    Attributes:
        segment: The longest segment. A row that is all padding is one segment.
        row: The widest row.
        rows_are_full: Whether rows do reach that width. A padding-free row seldom nears its bound.
    """

    segment: int | None = None
    row: int | None = None
    rows_are_full: bool = False

    @classmethod
    def of_rows(cls, max_length: int | None) -> "Extent":
        """Packed rows of up to `max_length` tokens."""
        return cls(max_length, max_length, rows_are_full=max_length is not None)


class Threshold(NamedTuple):
    """A length past which the configuration says that the model behaves otherwise."""

    name: str
    length: int


def place_threshold(config: PreTrainedConfig) -> Threshold | None:
    """The first place in a row from which a token's place may matter to the model's own attention."""
    found = []
    if getattr(config, "attn_temperature_tuning", False):
        found.append(Threshold("floor_scale", config.floor_scale - 1))
    if getattr(config, "attention_chunk_size", None):
        found.append(Threshold("attention_chunk_size", config.attention_chunk_size))
    return min(found, key=lambda threshold: threshold.length, default=None)


def position_threshold(config: PreTrainedConfig) -> Threshold | None:
    """The length of a segment past which the rotary frequencies of the whole batch may change."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    found = []
    for rope in by_layer_type or [parameters]:
        if rope.get("rope_type") == "longrope":
            name = "original_max_position_embeddings"
            found.append(Threshold(name, rope.get(name) or config.max_position_embeddings))
        elif "dynamic" in rope.get("rope_type", ""):
            found.append(Threshold("max_position_embeddings", config.max_position_embeddings))
    return min(found, key=lambda threshold: threshold.length, default=None)


def most_positions(config: PreTrainedConfig) -> int | None:
    """The number of positions that a configuration names. A model that has no limit may give -1."""
    positions: int = getattr(config, "max_position_embeddings", None) or 0
    return positions if positions > 0 else None


def longest_segment(config: PreTrainedConfig, extent: Extent) -> int:
    """The longest segment to probe beside. Only rotary models can pass their number of positions."""
    positions = most_positions(config)
    if extent.segment is None:
        return positions or _USUAL_WIDTH
    if positions is None or getattr(config, "rope_parameters", None):
        return extent.segment
    return min(extent.segment, positions)


def widest_row(config: PreTrainedConfig, extent: Extent) -> int:
    """The widest row to probe in."""
    if extent.row is not None and extent.rows_are_full:
        return extent.row
    width = min(_USUAL_WIDTH, most_positions(config) or _USUAL_WIDTH)
    threshold = place_threshold(config)
    if threshold is not None:
        width = max(width, threshold.length + _USUAL_WIDTH)
    return width if extent.row is None else min(width, extent.row)
