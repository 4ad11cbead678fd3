"""What refinement is given and what it returns. `rows` always chooses data sets, without repeats."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

FIGURES = ("ess", "pareto_k", "efficiency", "r_hat", "divergences", "log_evidence", "log_evidence_se")
# At this effective sample size a mean's standard error is 0.05 sd.
LEAST_ESS = 400

WeightedDraw = Callable[[Tensor, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Target:
    """The posteriors of a batch of data sets.

    Attributes:
        log_density: `(z (b, n, d), rows (b,)) -> (b, n)`, the log joint, whose integral is the evidence.
        differentiable: Whether autograd can go through `log_density`.
        dispersed: `(rows, n) -> (b, n, d)`, prior draws or other wide starts. They may hold NaN.
        slow: Whether each draw costs a run of the model, so that evaluations must be rationed.
        global_size: In a hierarchy, the number of coordinates that come before the groups'.
        group_size: The coordinates of each group, which given the global ones is independent of the rest.
        seconds: What a gradient at so many points costs, from a count of its work and never from a clock.
    """

    log_density: Callable[[Tensor, Tensor], Tensor]
    differentiable: bool
    dispersed: Callable[[Tensor, int], Tensor]
    slow: bool = False
    global_size: int = 0
    group_size: int = 0
    seconds: Callable[[int], float] = lambda points: 0.0


@dataclass(frozen=True)
class Proposal:
    """A guide's answers for a batch of data sets.

    Attributes:
        draw: `(rows, n) -> (b, n, d)`, the guide's own draws.
        draw_weighted: Heavy-tailed draws and their log density, or None if the guide has no density.
    """

    draw: Callable[[Tensor, int], Tensor]
    draw_weighted: WeightedDraw | None


@dataclass
class Checked:
    """Draws with their verdicts.

    Attributes:
        draws: `(B, num_draws, d)`. Dependent draws are neighbours, so autocorrelation reveals them.
        method: What made each data set's draws.
        passed: `(B,)` booleans.
        figures: A `(B,)` tensor for each name in `FIGURES`, NaN where it does not apply.
    """

    draws: Tensor
    method: list[str]
    passed: Tensor
    figures: dict[str, Tensor]


def answer(draws: Tensor, method: str, passed: Tensor, figures: dict[str, Tensor]) -> Checked:
    """One method's answers, with NaN for the figures that it does not give."""
    absent = draws.new_full((len(draws),), math.nan)
    complete = {name: figures.get(name, absent).to(draws.dtype, copy=True) for name in FIGURES}
    return Checked(draws, [method] * len(draws), passed, complete)


def concatenate(parts: list[Checked]) -> Checked:
    if len(parts) == 1:
        return parts[0]
    return Checked(
        torch.cat([part.draws for part in parts]),
        [method for part in parts for method in part.method],
        torch.cat([part.passed for part in parts]),
        {name: torch.cat([part.figures[name] for part in parts]) for name in FIGURES},
    )


def overwrite(old: Checked, places: Tensor, new: Checked, where: Tensor | None = None) -> None:
    """Put the answers of `new`, or those that the mask `where` picks, at their `places` in `old`."""
    picked = torch.arange(len(places), device=places.device) if where is None else indices(where)
    places = places[picked]
    old.draws[places] = new.draws[picked]
    old.passed[places] = new.passed[picked]
    for name in FIGURES:
        old.figures[name][places] = new.figures[name][picked]
    for place, source in zip(places.tolist(), picked.tolist(), strict=True):
        old.method[place] = new.method[source]


def indices(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def chunks(rows: Tensor, numbers_each: int) -> tuple[Tensor, ...]:
    """Cut `rows` so that a tensor with `numbers_each` for each row stays small."""
    return rows.split(max(1, 2**23 // numbers_each)) if len(rows) else ()


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[i, index[i, j]]` for all `i` and `j`."""
    return values[torch.arange(len(values), device=values.device)[:, None], index]


def or_impossible(log_values: Tensor) -> Tensor:
    return log_values.nan_to_num(-math.inf, -math.inf, -math.inf)


def density(target: Target, z: Tensor, rows: Tensor) -> Tensor:
    """The log density, with -inf for whatever is not finite."""
    return or_impossible(target.log_density(z, rows)).to(z.dtype)


def density_and_gradient(target: Target, z: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        log_p = target.log_density(z, rows)
        # A flat density has no graph.
        total = log_p.sum().requires_grad_()
        (gradient,) = torch.autograd.grad(total, z, materialize_grads=True)
    return or_impossible(log_p.detach()).to(z.dtype), gradient.detach()
