"""Telling the user, once, what sharing does not save or draws differently."""

import warnings

import torch

from batchspec.spec import BatchSpecWarning


class SharingNotices:
    """The warnings about one model. None is for a result that would be wrong: those are errors."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._said: set[str] = set()

    def say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(f"SHARE-3: {message}", BatchSpecWarning, stacklevel=2)

    def name_obstacle(self, obstacle: str) -> None:
        self.say(obstacle, f"a batch with {obstacle} is computed whole, with its padding. It stays exact.")

    def name_noise(self, model: torch.nn.Module) -> None:
        noisy = sorted({name for module in model.modules() for name in _noise_of(module)})
        if noisy:
            self.say(
                "noise",
                f"{self._model_name} has dropout or noise ({', '.join(noisy)}). A shared token gets one draw, where "
                "each of its copies had its own. Set it to 0 for the losses of the padded batch.",
            )


def _noise_of(module: torch.nn.Module) -> list[str]:
    if isinstance(module, torch.nn.Dropout):
        return ["Dropout"] if module.p > 0 else []
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, float)
        and value > 0
        and any(word in name for word in ("dropout", "layerdrop", "noise"))
    ]
