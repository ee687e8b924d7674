"""The words of the refusals and the warning of the MIX rules, and the limit of MIX-10."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from batchspec.spec.errors import BatchSpecWarning, InputError, OptionError, StateError
from batchspec.spec.options.mixing import StepShape
from batchspec.spec.results import BucketShare

ONLY_SOURCE = "data"
"""What ``usage`` calls lengths that came without a name."""

_MOST_NAMED = 5


def empty_source(name: str, overlong: int = 0) -> InputError:
    if overlong:
        return InputError(
            f"source {name!r} is empty once its documents above max_length are dropped. "
            "Use overlong='cut', or leave the source out.",
            "MIX-1",
        )
    return InputError(f"source {name!r} is empty: it has no tokens. Leave it out.", "MIX-1")


def out_of_bounds(name: str, steps: int, max_length: int) -> OptionError:
    return OptionError(
        f"after {steps} steps, source {name!r} would be more than {2 * max_length} tokens from its share, "
        "because the stages change faster than whole rows can follow. Use fewer or longer stages.",
        "MIX-6",
    )


def too_many_passes(passes: Mapping[str, Fraction], max_passes: object) -> OptionError:
    """`passes` holds the sources that pass the limit."""
    rounded = {name: math.ceil(count * 1000) / 1000 for name, count in passes.items()}
    worst = sorted(rounded, key=lambda name: -rounded[name])
    listed = _some([f"{rounded[name]} passes over source {name!r}" for name in worst])
    return OptionError(
        f"the run makes {listed}, above max_passes={max_passes}. Use fewer steps, less weight there, "
        f"or max_passes={rounded[worst[0]]}.",
        "MIX-7",
    )


def one_epoch(epoch: int) -> OptionError:
    return OptionError(
        f"a mixed run is one epoch, so there is no epoch {epoch}. To train for longer, raise steps. "
        "In Lightning, set max_epochs=1.",
        "MIX-8",
    )


def surely_too_many_passes(name: str, passes: Fraction, max_passes: object) -> OptionError:
    return OptionError(
        f"the run makes at least {math.floor(passes * 1000) / 1000} passes over source {name!r}, above "
        f"max_passes={max_passes}. Use fewer steps, less weight there, or a higher max_passes.",
        "MIX-7",
    )


def check_rows_hold_trees(shapes: Sequence[StepShape]) -> None:
    for shape in shapes:
        if shape.max_length < shapes[0].max_length:
            raise OptionError(
                f"the stage at step {shape.first_step} has shorter rows than the trees, which were divided for "
                f"max_length={shapes[0].max_length}. Keep that length, or pass share=False.",
                "MIX-12",
            )


def damaged_epoch() -> StateError:
    return StateError(
        "the state's epoch is damaged: a mixed run has only epoch 0. Load an earlier checkpoint.", "MIX-8"
    )


def past_the_end(next_step: int, steps: int) -> StateError:
    return StateError(
        f"the state was saved after {next_step} steps, but this run has steps={steps}. Raise steps.", "MIX-8"
    )


def stages_in_decomposition() -> OptionError:
    return OptionError(
        "Dataset Decomposition takes no stages. Pass one dict from names of sources to weights.", "MIX-10"
    )


def weights_without_sources() -> OptionError:
    return OptionError("weights need sources. Pass lengths as a dict from names to lengths.", "MIX-1")


def prompt_parted_by_mixing(document: str, max_length: int, as_flags: bool = False) -> OptionError:
    """`document` says which one."""
    cut, divide = (
        ("--strategy bfd", "--strategy bfd_split") if as_flags else ("strategy='bfd'", "strategy='bfd_split'")
    )
    return OptionError(
        f"{document} has a prompt and more than {max_length:,} tokens. A mixture divides long documents, so targets "
        f"would be trained without their prompt. Use longer rows, or {cut}, which cuts as fine-tuning does. "
        f"To divide them anyway, name {divide}.",
        "MIX-11",
    )


def prompt_parted_by_decomposition(document: int, as_flags: bool = False) -> OptionError:
    divide = "--divide-prompts" if as_flags else "divide_prompts=True"
    return OptionError(
        f"document {document} has a prompt, and Dataset Decomposition would divide it, so targets would be trained "
        f"without their prompt. Pack such data instead. To divide it anyway, pass {divide}.",
        "MIX-11",
    )


def check_weights_held(shares: Sequence[BucketShare], fill_in: bool) -> None:
    """MIX-10: refuse, or warn of, sources that have too few pieces for their weight."""
    if all(share.given >= share.wanted for share in shares):
        return
    given, wanted = Counter[str](), Counter[str]()
    for share in shares:
        given[share.source] += share.given
        wanted[share.source] += share.wanted
    short = [
        f"source {share.source!r} has {share.given} of the {share.wanted} tokens wanted at length {share.length}"
        for share in shares
        if share.given < share.wanted
    ]
    overall = [
        f"{name!r} gets {given[name] / given.total():.1%} for {wanted[name] / given.total():.1%}"
        for name in sorted(given, key=lambda name: given[name] - wanted[name])
    ]
    words = (
        f"the weights cannot hold in every bucket: {_some(short)}. Of all tokens, {_some(overall)}. "
        "To hold the weights, take fewer tokens with token_budget or mixture."
    )
    if not fill_in and any(10 * given[name] < 9 * wanted[name] for name in wanted):
        raise OptionError(f"{words} To let other sources fill in, pass fill_in=True.", "MIX-10")
    warnings.warn(
        f"MIX-10: {words} Other sources fill in, as sampler.bucket_shares lists.",
        BatchSpecWarning,
        stacklevel=3,
    )


def _some(phrases: Sequence[str]) -> str:
    listed = ", ".join(phrases[:_MOST_NAMED])
    if len(phrases) > _MOST_NAMED:
        return f"{listed} and {len(phrases) - _MOST_NAMED} more"
    return listed
