"""Fitting a model's parameters by marginal likelihood.

Draws from the posterior at the present values give the marginal likelihood at others, by importance sampling
(Geyer and Thompson 1992, https://doi.org/10.1111/j.2517-6161.1992.tb01443.x). That holds only nearby, so far
from the maximum a step of Monte Carlo EM gains more (Wei and Tanner 1990). Each round takes the better step.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_amortize import internals
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program.execution import UNKNOWN
from pyro_amortize.program.layout import take
from pyro_amortize.program.plain import plain_instance
from pyro_amortize.results.run import Draws, Run
from pyro_amortize.samplers.tensors import spaced

MAX_ROUNDS, STEPS = 25, 25  # posteriors, and iterations of L-BFGS on each
MIN_GAIN = 0.02  # nats, which a parameter gains by moving a fifth of its standard error
MIN_EFFICIENCY, PENALTY = 0.3, 20.0  # of the weights, and the nats for each squared log of a shortfall
ELEMENTS, MIN_DRAWS = 2**21, 64  # over all draws, whose graph is held at once
MAX_NAMED = 10


def learn_params(fit: Callable[[], Run]) -> Run:
    """The last of the runs that `fit` makes, each at the present parameters. An error puts those back."""
    run = fit()
    params = _informed_params(run.parts[0])
    before = [value.detach().clone() for value in params.values()]
    try:
        for _ in range(MAX_ROUNDS):
            gain = _improve(list(params.values()), run.parts) if not run.interrupted else 0
            run = run if run.interrupted else fit()
            if gain < MIN_GAIN * math.sqrt(sum(value.numel() for value in params.values())):
                break
        else:
            warnings.warn(
                f"The parameters had not converged after {MAX_ROUNDS} rounds: the last gained {gain:.2g} "
                "nats. The posterior is right for their present values. Run again to go on.",
                stacklevel=4,
            )
    except Exception:
        _assign(list(params.values()), before)
        raise
    names = ", ".join(list(params)[:MAX_NAMED]) + " and others" * (len(params) > MAX_NAMED)
    note = f"Fitted by marginal likelihood and taken as known, so their own uncertainty is left out: {names}."
    return replace(run, note=note)


def _informed_params(part: Draws) -> dict[str, Tensor]:
    """By name, the unconstrained tensors that the data's density follows, directly or through latents."""
    program = part.program
    if program.structure.no_density:
        raise UnsupportedModelError(f"learn_params=True needs a density, but {program.structure.no_density}.")
    given = {n: x.clone().requires_grad_(x.is_floating_point()) for n, x in take(part.values, (0, 0)).items()}
    instance = plain_instance(program, part.data, 0)
    with torch.enable_grad(), _learning([part]), program.model.isolated():
        visits = instance.run(given)
        reads = {name: _leaves(visit.log_prob()) for name, visit in visits.items() if visit.is_scored}
    # No gradient passes through a discrete latent, so its prior counts as informed.
    open_ = [n for n in reads if visits[n].kind not in UNKNOWN or visits[n].support.is_discrete]
    for name in open_:
        open_ += [n for n, x in given.items() if n not in open_ and id(x) in reads[name] and n in reads]
    found = {
        key: leaf for name in open_ for key, leaf in reads[name].items() if key not in map(id, given.values())
    }
    stored = {name: pyro.get_param_store().get_state()["params"].get(name) for name in program.model.params}
    for name, value in stored.items():
        if (
            value is not None
            and id(value) not in found
            and value.requires_grad
            and not isinstance(value, torch.nn.Parameter)
        ):
            raise UnsupportedModelError(
                f"No data inform the parameter '{name}': the likelihood depends on it neither directly nor "
                "through a latent. Remove it, or make it a plain tensor."
            )
    if not found:
        raise UnsupportedModelError(
            "learn_params=True found no pyro.param or nn.Parameter that the data inform."
        )
    names = {id(value): name.replace("$$$", ".") for name, value in stored.items()}
    return {
        names.get(key, f"a tensor of shape {tuple(leaf.shape)} (no. {place})"): leaf
        for place, (key, leaf) in enumerate(found.items(), 1)
    }


def _leaves(value: Tensor) -> dict[int, Tensor]:
    """By their ids, the tensors that autograd would give this value's gradient to."""
    nodes: list[Any] = [value.clone().grad_fn]
    seen = set(nodes)
    for node in nodes:
        for other, _ in getattr(node, "next_functions", ()):
            if other not in seen:
                seen.add(other)
                nodes.append(other)
    return {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}


def _learning(parts: Sequence[Draws]) -> ExitStack:
    stack = ExitStack()
    for model in {part.program.model for part in parts}:
        stack.enter_context(internals.patched(model, "learns_params", True))
    return stack


def _improve(params: list[Tensor], parts: Sequence[Draws]) -> float:
    """Move the parameters, and return what the log marginal likelihood has gained at least."""
    count = max(ELEMENTS // sum(len(part.data) * part.data.elements for part in parts), MIN_DRAWS)
    with torch.no_grad():
        draws = [spaced(p.program.unconstrain(p.data, p.values), min(count, p.num_draws)) for p in parts]

    def log_joint() -> Tensor:
        return torch.cat([p.program.log_joint(p.data, z).double() for p, z in zip(parts, draws, strict=True)])

    def marginal(ratios: Tensor) -> Tensor:
        total, log_count = ratios.logsumexp(1), math.log(ratios.shape[1])
        log_efficiency = 2 * total - (2 * ratios).logsumexp(1) - log_count
        return (
            total - log_count - PENALTY * (math.log(MIN_EFFICIENCY) - log_efficiency).relu().square()
        ).sum()

    with _learning(parts):
        with torch.no_grad():
            start = log_joint()
        is_usable = start.isfinite().all(1)
        gain = _maximise(params, lambda: (log_joint() - start)[is_usable].mean(1).sum())
        # From the step of EM, the weights can go further if they still hold there.
        with torch.no_grad():
            is_near = marginal((log_joint() - start)[is_usable]) >= gain
        return _maximise(params, lambda: marginal((log_joint() - start)[is_usable])) if is_near else gain


def _maximise(params: list[Tensor], objective: Callable[[], Tensor]) -> float:
    """By L-BFGS. The parameters end at the best point that it met, whose value is returned."""
    best, kept = -math.inf, [value.detach().clone() for value in params]
    gradients = [value.grad for value in params]

    def loss() -> Tensor:
        nonlocal best, kept
        value = objective()
        slopes = torch.autograd.grad(value, params, materialize_grads=True) if value.requires_grad else params
        is_finite = value.requires_grad and bool(value.isfinite()) and all(x.isfinite().all() for x in slopes)
        if is_finite and float(value.detach()) > best:
            best, kept = float(value.detach()), [own.detach().clone() for own in params]
        for own, slope in zip(params, slopes, strict=True):
            own.grad = -slope.contiguous() if is_finite else torch.zeros_like(own)
        return -value.detach() if is_finite else torch.tensor(1e3 - max(best, -1e30))

    try:
        with torch.enable_grad():
            torch.optim.LBFGS(
                params, max_iter=STEPS, tolerance_change=1e-4, line_search_fn="strong_wolfe"
            ).step(loss)
    finally:
        _assign(params, kept)
        for value, gradient in zip(params, gradients, strict=True):
            value.grad = gradient
    return best


@torch.no_grad()
def _assign(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for own, value in zip(params, values, strict=True):
        own.copy_(value)
