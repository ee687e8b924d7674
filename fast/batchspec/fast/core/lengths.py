"""Documents' lengths, as checked arrays."""

from collections.abc import Iterable, Iterator

import numpy as np

from batchspec.fast.kernels import Array, Ints
from batchspec.spec import faults
from batchspec.spec.options.checks import as_integer


def offsets_of(counts: Ints) -> Ints:
    """Zero, and then the running totals."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def narrowest(values: Array) -> Array:
    """A copy of numbers that are not negative, in a type that is just wide enough."""
    largest = values.max(initial=0)
    return values.astype(
        next((kind for kind in (np.uint16, np.uint32) if largest <= np.iinfo(kind).max), np.int64)
    )


def read_lengths(lengths: Iterable[int]) -> Ints:
    """The lengths as a checked int64 array, which is `lengths` itself if it is one."""
    if not isinstance(lengths, Iterable):
        raise faults.not_lengths(lengths)
    if getattr(lengths, "null_count", 0):
        lengths = lengths.to_pylist()  # type: ignore[attr-defined]
    array = np.asarray(lengths) if hasattr(lengths, "__array__") else None
    if array is not None and array.ndim != 1:
        raise faults.not_lengths(lengths)
    if array is None or array.dtype.kind not in "iu":
        values = list(lengths) if array is None else array.tolist()
        if not set(map(type, values)) <= {int}:
            for document, value in enumerate(values):
                if as_integer(value) is None:
                    raise faults.bad_length(document, value)
        try:
            array = np.array(values, np.int64)
        except OverflowError:
            array = np.array(values, object)
    # One pass in the usual case: a negative length, or a huge one, sets a high bit.
    bits = int(np.bitwise_or.reduce(array))
    if bits < 0:
        document = int(np.argmax(array < 0))
        raise faults.bad_length(document, int(array[document]))
    if bits * len(array) > faults.MAX_TOKENS and sum(array.tolist()) > faults.MAX_TOKENS:
        raise faults.too_many_tokens()
    return np.ascontiguousarray(array, np.int64)


def length_bytes(lengths: Array) -> Iterator[bytes]:
    """The lengths as little-endian int64, a part at a time."""
    return (lengths[low : low + 2**16].astype("<i8").tobytes() for low in range(0, len(lengths), 2**16))
