"""Kernels that move pieces as bytes, whatever the type of their values."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from batchspec.fast.kernels import Ints, intrinsic, kernel


@intrinsic
def _memcpy(_context: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _prefetch(_context: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        word = cgutils.int32_t
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(types.int64), emit


@kernel
def first_outside(documents: Ints, starts: Ints, lengths: Ints, document_lengths: Ints, beyond: int) -> int:
    """The first piece that is not inside its document, with `beyond` tokens to spare, or -1."""
    for piece in range(len(documents)):
        document, start, length = documents[piece], starts[piece], lengths[piece]
        if not 0 <= document < len(document_lengths) or start < 0:
            return piece
        if not 0 <= length <= document_lengths[document] - start - beyond:
            return piece
    return -1


@kernel
def copy_pieces(
    target: int, addresses: Ints, size: int, documents: Ints, starts: Ints, lengths: Ints
) -> None:
    """Write the pieces end to end at the address `target`. A value has `size` bytes."""
    for piece in range(len(documents)):
        if piece + 2 < len(documents):  # Pieces lie anywhere, so the processor cannot guess the next one.
            ahead = addresses[documents[piece + 2]] + starts[piece + 2] * size
            for line in range(0, min(lengths[piece + 2] * size, 512), 64):
                _prefetch(ahead + line)
        _memcpy(target, addresses[documents[piece]] + starts[piece] * size, lengths[piece] * size)
        target += lengths[piece] * size
