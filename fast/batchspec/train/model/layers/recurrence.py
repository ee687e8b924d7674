"""Running a model's recurrent and convolutional layers by a layout, with their own code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer, PreTrainedModel

from batchspec.spec.shapes import Batch
from batchspec.train.model.boundaries import BOUNDARY_KEYS
from batchspec.train.model.finding import argument_names, is_partitioned
from batchspec.train.model.layers.audit import AUDIT, noise_like, output_and_gradients, what_differs
from batchspec.train.model.layers.stacks import StackPlan, Stretch, plan_stacks
from batchspec.train.model.layout import LAYOUT, Forest, Unservable, is_empty_mask, keywords_in
from batchspec.train.model.replacements import Replacements
from batchspec.train.upstream.transformers import CACHE_ARGUMENTS, CHECKPOINTING, CarriedState, StateKey

_ABOUT_THE_BATCH = {LAYOUT, AUDIT, *BOUNDARY_KEYS, "cu_seq_lens_unpadded", "seq_idx", "cache_position"}

Shortcuts = dict[tuple[object, ...], bool]
"""Whether the faster way holds, for each class of mixer, kind of layout, device, precision and mode."""


def find_mixers(backbone: torch.nn.Module) -> dict[torch.nn.Module, list[torch.nn.Module]]:
    """The layers that mix tokens outside attention, by the block that holds them.

    Such a layer takes a cache, and has a convolution over single channels. The model check finds any other.
    """
    found: dict[torch.nn.Module, list[torch.nn.Module]] = {}

    def search(module: torch.nn.Module, block: torch.nn.Module, owner: torch.nn.Module | None) -> None:
        if isinstance(module, GradientCheckpointingLayer):
            block, owner = module, None
        elif {*CACHE_ARGUMENTS, "use_cache"} & set(argument_names(module)):
            owner = module
        is_mixing = isinstance(module, torch.nn.Conv1d) and module.groups > 1
        if is_mixing and owner is not None and owner not in found.get(block, []):
            found.setdefault(block, []).append(owner)
        for child in module.children():
            search(child, block, owner)

    for child in backbone.children():
        if not isinstance(child, PreTrainedModel):  # An encoder of images or sound.
            search(child, backbone, None)
    return found


class MixerCall:
    """What a block has asked of its mixer: the arguments, with one value for each token where they have that."""

    def __init__(self, mixer: torch.nn.Module, forward: Callable[..., Any], arguments: Batch) -> None:
        self.mixer, self._forward = mixer, forward
        self._hidden_name = argument_names(mixer)[0]
        self.hidden: Tensor = arguments[self._hidden_name]
        self.cache_name = next((name for name in argument_names(mixer) if name in CACHE_ARGUMENTS), None)
        self._per_token: dict[str, Tensor] = {}
        self._others: Batch = {}
        for name, value in arguments.items():
            if name in _ABOUT_THE_BATCH or name == self._hidden_name:
                continue
            if torch.is_tensor(value) and value.shape[:2] == self.hidden.shape[:2]:
                self._per_token[name] = value.flatten(0, 1)
            else:
                self._others[name] = None if is_empty_mask(value) else value

    def run(self, hidden: Tensor, tokens: Tensor, **options: Any) -> Any:
        """Run the mixer on rows of hidden states, which stand for these tokens of the batch."""
        per_token = {name: value[tokens.to(value.device)] for name, value in self._per_token.items()}
        return self._forward(**self._others | per_token | {self._hidden_name: hidden} | options)

    def in_stacks(self, hidden: Tensor, layout: Forest, carries_state: bool = False) -> Any:
        """Compute the forest as dense batches, each row of which lies on one path. That is right for any mixer."""
        if ("stacks", carries_state) not in layout.derived:
            layout.derived["stacks", carries_state] = plan_stacks(layout, carries_state)
        plan: StackPlan = layout.derived["stacks", carries_state]
        sizes = [len(stack.stretches) * stack.width for stack in plan.stacks]
        stacked = hidden.flatten(0, 1).index_select(0, plan.tokens.to(hidden.device))

        outputs = []
        final_states: dict[Stretch | None, dict[StateKey, Tensor]] = {None: {}}
        for stack, rows, tokens in zip(plan.stacks, stacked.split(sizes), plan.tokens.split(sizes)):
            starts = [final_states[stretch.source] for stretch in stack.stretches]
            state = CarriedState({key: torch.cat([start[key] for start in starts]) for key in starts[0]})
            options = {str(self.cache_name): state} if stack.is_continued or state.given else {}
            shape = len(stack.stretches), stack.width
            outputs.append(self.run(rows.unflatten(0, shape), tokens.view(shape), **options))
            if stack.is_continued:
                by_row = {key: states.split(1) for key, states in state.written.items()}
                for row, stretch in enumerate(stack.stretches):
                    final_states[stretch] = {key: states[row] for key, states in by_row.items()}
        return _in_batch_shape(outputs, plan.places, hidden.shape[:2])

    def with_boundaries(self, hidden: Tensor, layout: Forest) -> Any:
        """Compute a packed batch as one row, by kernels that take its boundaries."""
        bounds = layout.bounds.to(hidden.device)
        tokens = torch.arange(hidden.shape[:2].numel(), device=hidden.device)
        runs = torch.searchsorted(bounds, tokens.int(), right=True, out_int32=True) - 1
        boundaries = dict(zip(BOUNDARY_KEYS, (bounds, bounds, layout.longest, layout.longest)))
        output = self.run(hidden.flatten(0, 1)[None], tokens[None], seq_idx=runs[None], **boundaries)
        return _in_batch_shape([output], tokens, hidden.shape[:2])

    def by_shortcut(self, hidden: Tensor, layout: Forest) -> Any:
        """The faster way, which is right only for some mixers and kernels: see `shortcut_holds`."""
        if layout.parents is None:
            return self.with_boundaries(hidden, layout)
        return self.in_stacks(hidden, layout, carries_state=True)

    def shortcut_holds(self, layout: Forest) -> bool:
        hidden = noise_like(self.hidden)
        try:
            with torch.enable_grad():
                is_exact = self._keeps_apart(hidden, layout) and (
                    layout.parents is None or self._heeds_state(hidden)
                )
            actual, expected = (
                output_and_gradients(lambda leaf, way=way: _as_one_tensor(way(leaf, layout)), [hidden])
                for way in (self.by_shortcut, self.in_stacks)
            )
        except torch.OutOfMemoryError:
            raise
        except Exception:  # A layer that knows no boundaries or no such cache can fail in any way.
            return False
        return is_exact and what_differs(actual, expected) is None

    def _keeps_apart(self, hidden: Tensor, layout: Forest) -> bool:
        """Whether each run's outputs have a gradient of exactly zero at the tokens off its path."""
        leaf = hidden.detach().requires_grad_()
        output = _as_one_tensor(self.by_shortcut(leaf, layout)).flatten(0, 1)
        tokens = torch.arange(len(output)) if layout.path_tokens is None else layout.path_tokens.cpu()
        for path in tokens.split((layout.paths or layout).host_bounds.diff().tolist()):
            [gradient] = torch.autograd.grad(output[path], leaf, noise_like(output[path]), retain_graph=True)
            if gradient.flatten(0, 1).cpu().index_fill(0, path, 0).any():
                return False
        return True

    def _heeds_state(self, hidden: Tensor) -> bool:
        """Whether a gradient passes through each state. An untrained Mamba comes close without using it."""
        leaf = hidden[:1].detach().requires_grad_()
        tokens = torch.arange(leaf.shape[1])[None]
        before = CarriedState({})
        self.run(leaf, tokens, **{str(self.cache_name): before})
        after = CarriedState({key: state.detach().requires_grad_() for key, state in before.written.items()})
        output = _as_one_tensor(self.run(leaf, tokens, **{str(self.cache_name): after}))
        links = [(state, leaf) for state in before.written.values()]
        links += [(output, state) for state in after.given.values()]
        return bool(links) and all(
            torch.autograd.grad(effect, cause, noise_like(effect), retain_graph=True)[0].any()
            for effect, cause in links
        )


def _in_batch_shape(outputs: list[Any], places: Tensor, shape: torch.Size) -> Any:
    if isinstance(outputs[0], tuple):
        return tuple(_in_batch_shape(list(parts), places, shape) for parts in zip(*outputs))
    if outputs[0] is None:
        return None
    stacked = torch.cat([output.flatten(0, 1) for output in outputs])
    return stacked.index_select(0, places.to(stacked.device)).unflatten(0, shape)


def _as_one_tensor(output: Any) -> Tensor:
    parts = output if isinstance(output, tuple) else (output,)
    return torch.cat([part.flatten(2) for part in parts if part is not None], dim=2)


class RecurrentBlock:
    """Has a block's mixers follow the layout that the block is given, for the length of that call.

    A block need not pass its keywords on to its mixers. Hub kernels replace a mixer's ``forward`` whenever the model's
    mode changes, so nothing stays in its place.
    """

    def __init__(self, block: torch.nn.Module, mixers: list[torch.nn.Module], shortcuts: Shortcuts) -> None:
        self._mixers = mixers
        self._replaced = Replacements()
        self._shortcuts = shortcuts
        self.hooks = [
            block.register_forward_pre_hook(self._enter, with_kwargs=True),
            block.register_forward_hook(self._leave, always_call=True),
            *(mixer.register_forward_pre_hook(self._refuse_stray_call, with_kwargs=True) for mixer in mixers),
        ]

    @torch.compiler.disable
    def _enter(self, block: torch.nn.Module, arguments: tuple[Any, ...], options: Batch) -> None:
        self._replaced.undo()  # An interrupt skips the hook that does this.
        options = options | keywords_in(options.get("attention_mask"))
        if LAYOUT not in options:
            return
        self._follow(options[LAYOUT], is_probe=AUDIT in options)
        if hasattr(block, CHECKPOINTING):  # The backward pass runs the block again, without its hooks.
            checkpoint = getattr(block, CHECKPOINTING)

            def with_layout(forward: Callable[..., Any], *inputs: Any) -> Any:
                return checkpoint(partial(self._run_by, options[LAYOUT], forward), *inputs)

            self._replaced.set(block, CHECKPOINTING, with_layout)

    @torch.compiler.disable
    def _leave(self, *_: object) -> None:
        self._replaced.undo()

    def _follow(self, layout: Forest, is_probe: bool) -> None:
        for mixer in self._mixers:
            self._replaced.set(mixer, "forward", partial(self._mix, mixer, mixer.forward, layout, is_probe))

    @torch.compiler.disable
    def _run_by(self, layout: Forest, forward: Callable[..., Any], *inputs: Any) -> Any:
        self._replaced.undo()
        self._follow(layout, is_probe=False)
        try:
            return forward(*inputs)
        finally:
            self._replaced.undo()

    @torch.compiler.disable
    def _refuse_stray_call(self, mixer: torch.nn.Module, arguments: object, options: Batch) -> None:
        if not self._replaced and (LAYOUT in options or is_empty_mask(options.get("attention_mask"))):
            raise Unservable(
                f"its {type(mixer).__name__} is run outside its block (checkpoint whole blocks only)"
            )

    @torch.compiler.disable
    def _mix(
        self,
        mixer: torch.nn.Module,
        forward: Callable[..., Any],
        layout: Forest,
        is_probe: bool,
        /,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        call = MixerCall(mixer, forward, dict(zip(argument_names(mixer), arguments)) | options)
        device_type = call.hidden.device.type
        precision = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        case = type(mixer), layout.parents is None, device_type, precision, call.hidden.dtype
        if is_probe and (*case, False) not in self._shortcuts:
            if is_partitioned(mixer):
                raise Unservable(
                    f"ZeRO-3 needs all ranks to call its {type(mixer).__name__} equally often (use FSDP or ZeRO-2)"
                )
            for training in (True, False):  # Some mixers have a fused kernel for training alone.
                mixer.training = training
                self._shortcuts[*case, mixer.training] = call.shortcut_holds(layout)
        if self._shortcuts.get((*case, mixer.training)):
            return call.by_shortcut(call.hidden, layout)
        return call.in_stacks(call.hidden, layout)
