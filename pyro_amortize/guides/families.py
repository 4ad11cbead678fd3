"""The four guides. They differ only in the estimator of the whitened posterior."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pyro_amortize.guides.choice import PosteriorOptions
from pyro_amortize.guides.compose.fit import ComposedOptions
from pyro_amortize.guides.guide import Guide
from pyro_amortize.nn.estimators import (
    ConsistencyOptions,
    EstimatorOptions,
    FlowMatchingOptions,
    FlowOptions,
    ScoreOptions,
)
from pyro_amortize.nn.readers import Readers, SummaryChoice


class FlowGuide(Guide):
    """A normalizing flow: the fastest to draw from and to check, and the one to start with.

    >>> guide = pa.FlowGuide(model).fit((x, y))  # doctest: +SKIP
    >>> pa.Amortized(guide).run_many(datasets)  # doctest: +SKIP

    Args:
        model: An unmodified Pyro model.
        summary: A network from `pa.summaries`, a module of your own, or {site: either}. A module for a site,
            or for an image, maps its scaled values (batch, *site) to (batch, k). Any other gets scaled rows
            (batch, rows, columns), or (batch, columns) if there are none. By default the model chooses.
        observed: The names of the data sites, for a model that is called without data.
        gradients: Whether the posterior may be whitened with the density's gradients. "auto" tries them where
            they could help, and never under `num_simulations`. They are kept only if held-out simulations
            favour them.
        device: Where to simulate, train, draw and refine.
        spline_layers: Spline couplings, which give skew and several modes.
        affine_layers: Affine couplings, which are cheaper.
        width: Hidden units of each coupling. Sizes left `None` follow from the dimension and the budget.
        bins: Bins of each spline.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        summary: SummaryChoice = None,
        observed: Sequence[str] | None = None,
        gradients: bool | str = "auto",
        device: torch.device | str | None = None,
        spline_layers: int | None = None,
        affine_layers: int | None = None,
        width: int | None = None,
        bins: int | None = None,
    ) -> None:
        options = FlowOptions(
            spline_layers=spline_layers, affine_layers=affine_layers, width=width, bins=bins
        )
        super().__init__(*_guide_arguments(model, options, summary, observed, gradients, device))


class ScoreGuide(Guide):
    """A diffusion model, trained by denoising score matching. The first five arguments are `FlowGuide`'s.

    >>> guide = pa.ScoreGuide(model, solver="sde").fit((x, y))  # doctest: +SKIP

    Args:
        schedule: "cosine" or "linear" (variance preserving), "exploding" or "edm".
        target: What the network predicts: "v", "noise" or "edm".
        solver: "euler", "midpoint" or "rk4" for the probability-flow ODE, or "sde" for the reverse diffusion.
            Weighted draws always come from the ODE.
        width: Hidden units.
        blocks: Residual blocks.
        compose: The name of a plate whose rows or groups are independent given the sites outside it. The
            guide then learns one group's score, with no noise added, and sums it over any number of groups.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        summary: SummaryChoice = None,
        observed: Sequence[str] | None = None,
        gradients: bool | str = "auto",
        device: torch.device | str | None = None,
        schedule: str = ScoreOptions.schedule,
        target: str = ScoreOptions.target,
        solver: str = ScoreOptions.solver,
        width: int | None = None,
        blocks: int | None = None,
        compose: str | None = None,
    ) -> None:
        options = ScoreOptions(schedule=schedule, target=target, solver=solver, width=width, blocks=blocks)
        if compose is None:
            super().__init__(*_guide_arguments(model, options, summary, observed, gradients, device))
            return
        if not isinstance(compose, str):
            raise TypeError(f"compose takes a plate's name; it was given {compose!r}.")
        if summary is not None or gradients is True or options != ScoreOptions(width=width, blocks=blocks):
            raise ValueError(
                "compose= reads one group at a time and runs no diffusion, so it takes no summary, "
                "gradients, schedule, target or solver."
            )
        super().__init__(model, ComposedOptions(compose, width, blocks), observed, device)


class FlowMatchingGuide(Guide):
    """A velocity field along straight paths. The first five arguments are `FlowGuide`'s.

    >>> guide = pa.FlowMatchingGuide(model).fit((x, y))  # doctest: +SKIP

    Args:
        solver: "euler", "midpoint" or "rk4", with one, two and four network calls a step.
        width: Hidden units.
        blocks: Residual blocks.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        summary: SummaryChoice = None,
        observed: Sequence[str] | None = None,
        gradients: bool | str = "auto",
        device: torch.device | str | None = None,
        solver: str = FlowMatchingOptions.solver,
        width: int | None = None,
        blocks: int | None = None,
    ) -> None:
        options = FlowMatchingOptions(solver=solver, width=width, blocks=blocks)
        super().__init__(*_guide_arguments(model, options, summary, observed, gradients, device))


class ConsistencyGuide(Guide):
    """One to four network calls a draw, and no density. The first five arguments are `FlowGuide`'s.

    >>> guide = pa.ConsistencyGuide(model, steps=2).fit((x, y))  # doctest: +SKIP

    Args:
        steps: The network calls that training favours and that drawing takes by default.
        width: Hidden units.
        blocks: Residual blocks.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        summary: SummaryChoice = None,
        observed: Sequence[str] | None = None,
        gradients: bool | str = "auto",
        device: torch.device | str | None = None,
        steps: int | None = None,
        width: int | None = None,
        blocks: int | None = None,
    ) -> None:
        options = ConsistencyOptions(steps=steps, width=width, blocks=blocks)
        super().__init__(*_guide_arguments(model, options, summary, observed, gradients, device))


def _guide_arguments(
    model: Callable[..., Any],
    options: EstimatorOptions,
    summary: SummaryChoice,
    observed: Sequence[str] | None,
    gradients: bool | str,
    device: torch.device | str | None,
) -> tuple[Any, ...]:
    readers = Readers.of(summary)
    return model, PosteriorOptions(options, readers.built_in, gradients), observed, device, readers.own
