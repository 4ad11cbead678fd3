"""Modes between which chains do not move: each is sampled by itself, and weighed by bridge sampling."""

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import normal_like, permutation
from pyro_amortize.samplers.adaptation import Chains
from pyro_amortize.samplers.centring import from_original
from pyro_amortize.samplers.chains import run_chains
from pyro_amortize.samplers.checks import check
from pyro_amortize.samplers.convergence import chain_ess
from pyro_amortize.samplers.importance import systematic_counts
from pyro_amortize.samplers.kernels import MarkovKernel
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import furthest_apart, indices, spaced
from pyro_amortize.samplers.warmup import SUPERCHAINS, far_apart, grouped, reach_typical_set, warm_up

_MAX_RANK, _STARTS = 96, 8
_BRIDGE_ITERATIONS = 30
_MAX_ROUNDS, _STRAY_SDS = 5, 6.0


def weigh_separate_modes(
    kernel: MarkovKernel, target: Target, draws: Tensor, scouts: Tensor, num_draws: int, steps: int
) -> Result | None:
    """For one data set whose superchains gave these `draws (1, n, d)` and did not mix.

    Each superchain is tuned as if it were a data set of its own. Those that repeat a mode make room for
    `scouts (1, k, d)` that lie in none so far. None if there are too many modes to be sure of having all.
    """
    each = target.select(torch.zeros(SUPERCHAINS, dtype=torch.long, device=draws.device))
    # Its last draws are those of one chain, and so of one mode.
    own = draws[0, : draws.shape[1] // SUPERCHAINS * SUPERCHAINS].unflatten(0, (SUPERCHAINS, -1))
    starts = spaced(own[:, -_STARTS:], target.affordable(2e-4, 8, 32))
    strays, known = _features(target, scouts)[0], 0
    for _ in range(_MAX_ROUNDS):
        chains, window = warm_up(reach_typical_set(Chains.start(kernel, each, starts), steps)[0], steps)
        z = chains.original(torch.cat([state.z for state in window], 1))
        # That of a normal distribution with the chains' heights and metric.
        log_mass = torch.cat([state.log_p for state in window], 1).mean(1) + chains.metric.log_volume
        log_mass, values = log_mass.nan_to_num(-math.inf), _features(each, z)
        is_kept = _is_distinct(values, log_mass) & (log_mass > log_mass.max() - (15 + target.dim / 4))
        if len(rows := indices(is_kept)) in (0, SUPERCHAINS):
            return None
        strays = _outside(strays, values)
        if not len(strays) or len(rows) <= known:
            break
        known, starts = len(rows), spaced(z, starts.shape[1]).clone()
        starts[~is_kept] = _promising(strays, SUPERCHAINS - known)[:, None, : target.dim]
    else:
        return None
    chains = grouped(chains.select(rows), far_apart(window, SUPERCHAINS)[rows], steps)
    found = run_chains(chains, 2 * num_draws)
    log_mass, errors = _log_masses(chains, found.draws)
    # A mode that did not pass may be left out only if it has no mass, however far off its estimate is.
    is_light = (
        log_mass + 3 * errors < (log_mass - 3 * errors)[found.passed].logsumexp(0) - CRITERIA.negligible_mode
    )
    values = _features(chains.target, found.draws)
    rows = indices(~is_light & _is_distinct(values, log_mass + 1e6 * found.passed))
    return _mixed(
        target.rng, found.select(rows), log_mass[rows], errors[rows], _leak(values[rows]), num_draws
    )


def _leak(modes: Tensor) -> Tensor:
    """The largest share of a mode's draws `(K, n, 2 d + 1)` that went to another, and so count twice."""
    middle = modes.median(1, keepdim=True).values
    width = (modes - middle).abs().quantile(0.68, 1, keepdim=True)
    near = [((modes - at).abs() <= _STRAY_SDS * own).all(2) for at, own in zip(middle, width, strict=True)]
    is_near = torch.stack(near, 1)
    return (is_near.any(1) & ~is_near.diagonal().T).to(modes.dtype).mean(1).max()


def _features(target: Target, z: Tensor) -> Tensor:
    """What tells modes apart: place, steepness and height."""
    log_p, gradient = target.value_and_grad(z)
    return torch.cat([z, gradient.abs().nan_to_num(0.0, 0.0, 0.0), log_p[..., None]], 2)


def _outside(points: Tensor, modes: Tensor) -> Tensor:
    """Those `(k, 2 d + 1)` that lie far from, or far above, the draws `(K, n, 2 d + 1)` of every mode."""
    gaps = ((points[:, None] - modes.mean(1)) / modes.std(1)).nan_to_num(0.0)
    return points[((gaps[..., :-1].abs().amax(2) > _STRAY_SDS) | (gaps[..., -1] > _STRAY_SDS)).all(1)]


def _promising(points: Tensor, count: int) -> Tensor:
    """So many of them: the highest, and those that differ most in place, and then in steepness."""
    points = points[points[:, -1].argsort(descending=True)]
    places, slopes = points[None, :, :-1].chunk(2, 2)
    return points[furthest_apart(slopes.log1p(), count, furthest_apart(places, -(-count // 2)))[0]]


def _is_distinct(values: Tensor, merit: Tensor) -> Tensor:
    """Of sets of features `(K, n, 2 d + 1)` that agree in every mean, only the best is."""
    mean, sd = values.mean(1), values.std(1)
    is_same = ((mean[:, None] - mean).abs() <= sd[:, None].minimum(sd)).all(2)
    rank = merit.double().argsort().argsort()
    return ~(is_same & (rank[:, None] < rank)).any(1)


def _log_masses(chains: Chains, z: Tensor) -> tuple[Tensor, Tensor]:
    """Each mode's log mass and its standard error, by the optimal bridge to a normal (Meng and Wong 1996).

    The normal is fitted to the draws of half of the superchains, and the other half make the bridge.
    """
    target, centring = chains.moving, chains.target.geometry.centring
    u = from_original(centring, z, chains.coordinates) if centring and target is not chains.target else z
    fitted, held = u[:, : u.shape[1] // SUPERCHAINS * SUPERCHAINS].chunk(2, 1)
    gradient = target.value_and_grad(fitted)[1].nan_to_num(0.0, 0.0, 0.0)
    metric, mean = (
        chains.metric.updated(target.rng, fitted, gradient, 1.0, _MAX_RANK),
        fitted.mean(1, keepdim=True),
    )
    # For a normal, the mean gradient tells how far the draws' mean is off.
    mean = mean + metric.unwhiten(metric.whiten_gradient(gradient.mean(1, keepdim=True)))

    def log_ratio(x: Tensor) -> Tensor:
        log_q = -metric.whiten(x - mean).square().sum(2) / 2 - metric.log_volume[:, None]
        return (target(x) - log_q).double() + x.shape[2] / 2 * math.log(2 * math.pi)

    at_draws, at_normal = log_ratio(held), log_ratio(mean + metric.unwhiten(normal_like(target.rng, held)))
    log_mass = at_draws.median(1, keepdim=True).values
    for _ in range(_BRIDGE_ITERATIONS):
        inward, outward = (at_normal - log_mass).sigmoid(), (log_mass - at_draws).sigmoid()
        log_mass = log_mass + (inward.mean(1, keepdim=True) / outward.mean(1, keepdim=True)).log()
    effective = chain_ess(outward.view(len(z), SUPERCHAINS // 2, -1, 1))[:, 0].clamp_min(1)
    variance = sum(
        x.var(1) / x.mean(1).square() / n for x, n in ((inward, inward.shape[1]), (outward, effective))
    )
    assert isinstance(variance, Tensor)
    return log_mass[:, 0].nan_to_num(-1e30, -1e30, -1e30), variance.sqrt().nan_to_num(1e3, 1e3)


def _mixed(
    rng: Generator, modes: Result, log_mass: Tensor, errors: Tensor, leak: Tensor, num_draws: int
) -> Result:
    """Draws of all modes in random turns, as many from each as its weight asks."""
    weights, like = log_mass.softmax(0), modes.draws.new_empty(1)
    counts = systematic_counts(rng, weights[None], num_draws)[0].tolist()
    turns = torch.repeat_interleave(torch.tensor(counts, device=weights.device))[permutation(rng, num_draws)]
    places = turns.argsort(stable=True).argsort()

    def mixed(x: Tensor) -> Tensor:
        return torch.cat([spaced(x[mode, None], count) for mode, count in enumerate(counts) if count], 1)[
            :, places
        ]

    # The error of a weight follows from those of the log masses, through the softmax.
    sensitivity = weights.diag_embed() - weights[:, None] * weights
    weight_error = (sensitivity * errors).norm(dim=1).max()
    is_unsure = (
        (errors > 1)
        & (log_mass + 3 * errors > log_mass.max() - CRITERIA.negligible_mode)
        & (len(weights) > 1)
    )
    ess = modes.diagnostics["ess"].clamp_max(like.new_tensor(counts).clamp_min(1))
    found = {
        "mode_weight_error": weight_error + leak + is_unsure.any(),
        "ess": (1 / (weights.square() / ess).sum()).clamp_max(num_draws),
        "log_evidence": log_mass.logsumexp(0),
        "log_evidence_se": (weights * errors).norm(),
    }
    result = check(
        mixed(modes.draws), modes.method[0], "none", {name: x.to(like)[None] for name, x in found.items()}
    )
    result.diagnostics |= {
        "r_hat": modes.diagnostics["r_hat"].max()[None],
        "divergences": modes.diagnostics["divergences"].sum()[None],
    }
    result.failures[0] += tuple(failure for own in modes.failures for failure in own)
    return replace(result, sample_stats={name: mixed(x) for name, x in modes.sample_stats.items()})
