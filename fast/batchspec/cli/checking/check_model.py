"""``batchspec check-model``."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from batchspec.cli import flags
from batchspec.cli.terminal import say, show_json
from batchspec.spec import OptionError


def check_model(
    model: Annotated[
        str, Argument(metavar="NAME_OR_DIR", help="A causal language model. With --tiny, also a model type.")
    ],
    tiny: Annotated[bool, Option("--tiny", help="Shrink the configuration and use random weights.")] = False,
    max_length: Annotated[
        int | None, Option(help="The widest row to check. By default any that the configuration allows.")
    ] = None,
    attn_implementation: flags.Attention = None,
    dtype: flags.Dtype = "float32",
    device: flags.Device = None,
    json: flags.Json = False,
) -> None:
    """Check that a model keeps packed documents apart. Exits with 1 if it does not."""
    from batchspec import train
    from batchspec.train.model.loading import load_model

    loaded = load_model(model, tiny=tiny, attn_implementation=attn_implementation, dtype=dtype, device=device)
    verdict, refusal = train.check_model(loaded, max_length=max_length), None
    try:
        train.use_attention(loaded, max_length=max_length)
    except OptionError as error:
        refusal = str(error)
    if json:
        show_json(asdict(verdict) | {"attends_by_segment": refusal is None})
    else:
        say(verdict.message)
        say(f"The gradient to other documents is {verdict.leak:.2%} of what it is with no boundary.")
        say(refusal or "It can attend by segment, at the same cost in rows of any length.")
        if not verdict and refusal is None:
            say(
                "That keeps its documents apart. use_packing turns it on; in a loop of your own, call use_attention."
            )
        elif not verdict:
            say("Train this model on padded batches, or try another --attn-implementation.")
    if not verdict:
        raise typer.Exit(1)
