"""Putting functions in the place of a module's own, and taking them away again."""

from collections.abc import Callable
from typing import Any

import torch


class Replacements:
    """It is true while any are in place."""

    def __init__(self) -> None:
        self._before: list[tuple[torch.nn.Module, str, Callable[..., Any] | None]] = []

    def __bool__(self) -> bool:
        return bool(self._before)

    def set(self, module: torch.nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._before.append((module, name, vars(module).get(name)))
        setattr(module, name, function)

    def undo(self) -> None:
        while self._before:
            module, name, function = self._before.pop()
            if function is None:
                delattr(module, name)
            else:
                setattr(module, name, function)
