"""Encoding each distinct picture of a batch once."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.fast.kernels import Ints
from batchspec.spec.shapes import Batch
from batchspec.train.model.layout import Unservable

PIXELS, _GRID, _TILE_MASK = "pixel_values", "image_grid_thw", "pixel_attention_mask"
_SAMPLE = 64

Picture = dict[str, Tensor]
"""What the encoder gets of one picture, or of one tile where it takes tiles one by one."""


class EncodedPictures(NamedTuple):
    """The result of an encoder for a batch.

    Attributes:
        output: What the model's own method would have returned, with the features of every picture.
        features: A number for each feature, in order. Two are equal only for one feature of one picture.
    """

    output: Any
    features: Ints


class EncoderCall:
    """One call of a model's ``get_image_features``, taken apart into pictures.

    Raises:
        Unservable: If the arguments cannot be told apart by picture.
    """

    def __init__(self, method: Callable[..., Any], arguments: Sequence[Any], options: Batch) -> None:
        parameters = inspect.signature(method).parameters
        given = dict(zip(parameters, arguments)) | options
        tensors = {
            name: value for name, value in given.items() if name in parameters and torch.is_tensor(value)
        }
        self._method, self._options = method, {name: given[name] for name in given if name not in tensors}
        self._pictures = _split(tensors)

    def encode_once(self) -> EncodedPictures:
        """Run the encoder on the distinct pictures, and give each copy the features of its original."""
        originals, numbers = _distinct(self._pictures)
        output = self._encode(originals)
        sizes = np.array([len(features) for features in output.pooler_output])
        starts = np.cumsum(sizes) - sizes
        features = np.concatenate([starts[number] + np.arange(sizes[number]) for number in numbers])
        if len(originals) < len(numbers):
            output["pooler_output"] = _repeat(output.pooler_output, numbers, features)
            if output.get("deepstack_features") is not None:
                output["deepstack_features"] = [
                    _repeat(layer, numbers, features) for layer in output.deepstack_features
                ]
        return EncodedPictures(output, features)

    def refuse_mixing(self) -> None:
        """Raise `Unservable` unless a picture has the very same features beside either of two others."""
        picture = self._pictures[0]
        first, second = (
            self._encode([picture | {PIXELS: picture[PIXELS] * factor + 1}, picture]).pooler_output[1]
            for factor in (0.5, -1)
        )
        if not first.equal(second):
            raise Unservable("its encoder gives an image other features beside another image")

    def _encode(self, pictures: list[Picture]) -> Any:
        joined = {name: torch.cat([picture[name] for picture in pictures]) for name in pictures[0]}
        output = self._method(**joined, **self._options)
        features = getattr(output, "pooler_output", None)
        if features is None or len(features) != len(pictures) or any(own.ndim != 2 for own in features):
            raise Unservable("its encoder does not give each image features of its own")
        return output


def _split(tensors: dict[str, Tensor]) -> list[Picture]:
    if PIXELS not in tensors or not tensors[PIXELS].is_floating_point():
        raise Unservable(f"its encoder takes no {PIXELS}")
    if (
        _TILE_MASK in tensors and tensors[PIXELS].ndim == 5
    ):  # Each row has its tiles, and then tiles of zeros.
        is_real = tensors[PIXELS].flatten(2).any(dim=2)
        tensors = {name: value[is_real][:, None] for name, value in tensors.items()}
    parts = {name: value.split(1) for name, value in tensors.items() if name != PIXELS}
    patches = tensors[_GRID].prod(dim=-1).tolist() if _GRID in tensors else 1
    parts[PIXELS] = tensors[PIXELS].split(patches)
    if len(set(map(len, parts.values()))) > 1 or not len(tensors[PIXELS]):
        raise Unservable(f"its {', '.join(parts)} do not hold one entry for each image")
    return [dict(zip(parts, values)) for values in zip(*parts.values())]


def _distinct(pictures: list[Picture]) -> tuple[list[Picture], list[int]]:
    """The distinct pictures, and the number of each picture among them. A sample only spares comparisons."""
    flat = [picture[PIXELS].flatten() for picture in pictures]
    samples = [values[torch.arange(_SAMPLE) * len(values) // _SAMPLE] for values in flat]
    originals: list[Picture] = []
    numbers: list[int] = []
    by_sample: dict[tuple[float, ...], list[int]] = {}
    for picture, sample in zip(pictures, torch.stack(samples).tolist()):
        candidates = by_sample.setdefault(tuple(sample), [])
        number = next((number for number in candidates if _are_equal(originals[number], picture)), None)
        if number is None:
            number = len(originals)
            originals.append(picture)
            candidates.append(number)
        numbers.append(number)
    return originals, numbers


def _are_equal(first: Picture, second: Picture) -> bool:
    return all(value.equal(second[name]) for name, value in first.items())


def _repeat(values: Tensor | Sequence[Tensor], numbers: list[int], features: Ints) -> Any:
    """From the features of the distinct pictures to those of all. They come by picture, or else end to end."""
    if isinstance(values, Tensor):
        return values[torch.tensor(features if values.ndim == 2 else numbers, device=values.device)]
    return [values[number] for number in numbers]
