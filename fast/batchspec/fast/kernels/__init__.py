"""Bare Numba kernels. Their callers check the input and allocate the output.

Kernels that call each other share a file, because Numba's cache does not notice a change in another one. Only
the hash and the shuffle, which the contract fixes, are called across files.
None uses ``parallel=True``: once such a kernel has run, the OpenMP layer kills forked DataLoader workers.
Large arrays come from NumPy, which asks the system for huge pages, where Numba does not.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import extending
from numba.core.typing import Signature
from numpy.typing import NDArray

from batchspec.fast.kernels.caching import KernelCache

Ints = NDArray[np.int64]
Array = NDArray[Any]
Declaration = tuple[Signature, Callable[..., object]]
"""What an intrinsic returns: its types, and the function that emits its code."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _compile(function: _Function, **options: object) -> _Function:
    compiled = numba.njit(error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # No cache folder is writable.
        compiled._cache = KernelCache(function)  # noqa: SLF001  Numba has no other way to take one.
    return cast(_Function, compiled)


def kernel(function: _Function) -> _Function:
    """Compile a function that releases the GIL. It may not allocate, so it needs no reference counting."""
    return _compile(function, nogil=True, _nrt=False)


def allocating_kernel(function: _Function) -> _Function:
    """Compile a function that makes small arrays of its own."""
    return _compile(function)


def gil_kernel(function: _Function) -> _Function:
    """Compile a function that keeps the GIL, and so may read Python objects."""
    return _compile(function, _nrt=False)


def inline(function: _Function) -> _Function:
    """Compile a small helper of other kernels."""
    return _compile(function, _nrt=False, forceinline=True)


def view(function: _Function) -> _Function:
    """Paste a helper that returns a view into its callers: without reference counting it could not return one."""
    return _compile(function, inline="always")


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare an operation that is written in LLVM's terms."""
    return cast(Callable[..., Any], extending.intrinsic(function))
