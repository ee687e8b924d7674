"""Pictures. They need the ``plot`` extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from batchspec.data.jobs.stats import Comparison
from batchspec.data.remote.urls import Location
from batchspec.data.writers.output import check_target, drafting
from batchspec.data.writers.ownership import PICTURE_ENDINGS, PICTURE_MARK, own_picture
from batchspec.fast import DDSampler, MixedSampler
from batchspec.fast.kernels import Ints
from batchspec.spec import BatchSpecError, OptionError
from batchspec.spec.errors import require

_MOST_IN_A_LEGEND = 16

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def check_plot(path: Location) -> None:
    """Fail before the work, not after it."""
    if path.suffix.lower() not in PICTURE_ENDINGS:
        raise OptionError(f"the picture {path} needs one of the endings {', '.join(PICTURE_ENDINGS)}.")
    require("matplotlib.figure", "plot")
    check_target(path, overwrite=True, proof=own_picture)


@contextmanager
def after_writing(output: "Location | None") -> Iterator[None]:
    """If the picture fails, say that the output is whole."""
    try:
        yield
    except (BatchSpecError, OSError) as error:
        if output is not None:
            error.add_note(
                f"{output} was written, and is whole. Only the picture failed. To draw it alone, leave out --output."
            )
        raise


@contextmanager
def figure(
    path: Location, columns: int = 1, rows: int = 1, size: tuple[float, float] = (11, 4)
) -> Iterator[list["Axes"]]:
    """Give axes to draw on, and then save them to `path`."""
    canvas = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    axes = list(canvas.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    yield axes
    with drafting(path, (), overwrite=True, proof=own_picture) as work:
        canvas.savefig(
            work / "draft", format=path.suffix[1:].lower(), dpi=120, metadata={"Creator": PICTURE_MARK}
        )


def draw_schedule(axes: "Axes", sampler: DDSampler) -> None:
    """The sequence length over the steps of the sampler's epoch."""
    lengths = sampler.step_lengths()
    stride = max(1, len(lengths) // 4000)
    axes.plot(np.arange(len(lengths))[::stride], lengths[::stride], ".", markersize=3, alpha=0.5)
    for boundary in sampler.cycle_boundaries[1:-1]:
        axes.axvline(boundary, color="grey", linewidth=0.6)
    axes.set_yscale("log", base=2)
    axes.set_yticks(list(sampler.mixture), [f"{length:,}" for length in sampler.mixture])
    axes.set(xlabel="Step", ylabel="Sequence length")


def plot_buckets(
    path: Location, buckets: Sequence[dict[str, int]], sampler: DDSampler | None, title: str
) -> None:
    """Each bucket's share of the tokens, and the sequence length over the steps."""
    with figure(path, columns=2) as (shares, steps):
        total = max(1, sum(bucket["tokens"] for bucket in buckets))
        shares.bar(
            [f"{bucket['length']:,}" for bucket in buckets],
            [100 * bucket["tokens"] / total for bucket in buckets],
        )
        shares.set(xlabel="Sequence length", ylabel="Share of tokens (%)", title="Buckets")
        steps.set_title(title)
        if sampler is None:
            steps.text(
                0.5, 0.5, "No bucket fills a step.\nLower --tokens-per-step.", ha="center", va="center"
            )
            steps.set_axis_off()
        else:
            draw_schedule(steps, sampler)


def plot_mixture(path: Location, sampler: MixedSampler) -> None:
    """Each source's share in each stage, and its passes over the steps."""
    names = list(sampler.usage())
    labels = [name.replace("$", r"\$") for name in names]  # Or matplotlib would read them as formulas.
    edges = [*(first_step for first_step, _ in sampler.stages), sampler.num_steps]
    steps = np.unique([*np.linspace(0, sampler.num_steps, 100).astype(int), *edges])
    usages = [sampler.usage(step) for step in steps.tolist()]
    with figure(path, columns=2) as (shares, passes):
        below, lines = np.zeros(len(edges) - 1), []
        for name in names:
            above = below + [100 * stage[name] for _, stage in sampler.stages]
            lines += passes.plot(steps, [usage[name].passes for usage in usages])
            shares.stairs(above, edges, baseline=below, fill=True, color=lines[-1].get_color())
            below = above
        shares.set(
            xlabel="Step", ylabel="Share of tokens (%)", title="Stages", xlim=(0, edges[-1]), ylim=(0, 100)
        )
        passes.set(xlabel="Step", ylabel="Passes", title="Passes over each source")
        if len(names) <= _MOST_IN_A_LEGEND:
            passes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def plot_lengths(path: Location, lengths: Ints, results: Sequence[Comparison]) -> None:
    """The lengths, and how full each layout is at each max_length."""
    with figure(path, columns=2) as (histogram, fills):
        edges = np.unique(np.geomspace(max(1, lengths.min()), lengths.max() + 2, 60).astype(int))
        histogram.stairs(np.histogram(lengths, edges)[0], edges, fill=True)
        histogram.set(xscale="log", xlabel="Tokens", ylabel="Documents", title="Lengths, and each max_length")
        for result in results:
            histogram.axvline(result["max_length"], color="grey", linestyle="--")
        layouts = [{"unpacked": result["unpacked"], **result["strategies"]} for result in results]
        for at, name in enumerate(layouts[0]):
            places = np.arange(len(results)) + 0.8 * ((at + 0.5) / len(layouts[0]) - 0.5)
            fills.bar(
                places, [100 * layout[name]["fill"] for layout in layouts], 0.8 / len(layouts[0]), label=name
            )
        fills.set_xticks(range(len(results)), [f"{result['max_length']:,}" for result in results])
        fills.set(xlabel="max_length", ylabel="Positions that hold a token (%)", title="Fill")
        fills.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
