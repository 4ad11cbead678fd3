"""One guide, trained on eight groups at a time, pools up to 250,000 groups of Poisson counts.

    python -m examples.many_groups [picture.png]

The reference is quadrature. The plot shows the error of the global means against the number of groups.
"""

import sys
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_amortize as pa

COUNTS = 5  # in each group
CENTRE, LOG_SPREAD = dist.Normal(1.0, 1.0), dist.Normal(-0.7, 0.5)

Moments = dict[str, tuple[float, float]]  # each global site's mean and sd


def model(y: Tensor) -> None:
    centre = pyro.sample("centre", CENTRE)
    spread = pyro.sample("spread", dist.LogNormal(LOG_SPREAD.loc, LOG_SPREAD.scale))
    with pyro.plate("groups", len(y)):
        log_rate = pyro.sample("log_rate", dist.Normal(centre, spread))
        pyro.sample("y", dist.Poisson(log_rate.exp()[..., None]).expand(y.shape).to_event(1), obs=y)


def simulate(groups: int, seed: int) -> Tensor:
    """Counts for one draw from the prior. A seed gives the same global sites for any number of groups."""
    torch.manual_seed(seed)
    centre, spread = CENTRE.sample(), LOG_SPREAD.sample().exp()
    return torch.poisson((centre + spread * torch.randn(groups, 1)).exp().expand(groups, COUNTS))


def on_grid(log_likelihood, priors: tuple[dist.Normal, dist.Normal] = (CENTRE, LOG_SPREAD)) -> Moments:
    """Moments by quadrature over (centre, log spread), on a grid that closes in on the posterior."""
    loc, half = (
        torch.tensor([getattr(prior, name) for prior in priors]).double() for name in ("loc", "scale")
    )
    half = 6 * half
    steps = torch.linspace(-1, 1, 41, dtype=torch.float64)
    for _ in range(6):
        centres, logs = loc[0] + half[0] * steps, loc[1] + half[1] * steps
        heights = log_likelihood(centres[:, None], logs.exp()[None])
        heights = heights + priors[0].log_prob(centres)[:, None] + priors[1].log_prob(logs)
        weights = heights.flatten().softmax(0)
        points = torch.cartesian_prod(centres, logs)
        loc = weights @ points
        half = (7 * (weights @ (points - loc).square()).sqrt()).maximum(half / 5)
    values = torch.stack([points[:, 0], points[:, 1].exp()], 1)
    mean = weights @ values
    sd = (weights @ (values - mean).square()).sqrt()
    return {name: (float(mean[i]), float(sd[i])) for i, name in enumerate(("centre", "spread"))}


def reference(y: Tensor) -> Moments:
    """A group enters through its total, and its log rate is integrated by adaptive Gauss-Hermite rules."""
    totals, repeats = y.sum(1).double().unique(return_counts=True)
    nodes, weights = (torch.tensor(part) for part in np.polynomial.hermite_e.hermegauss(15))
    totals = totals[:, None]

    def log_likelihood(centre: Tensor, spread: Tensor) -> Tensor:
        centre, precision = centre[..., None, None], spread[..., None, None] ** -2
        guess = ((totals + 0.5) / COUNTS).log()
        mode = ((totals + 0.5) * guess + precision * centre) / (totals + 0.5 + precision)
        for _ in range(4):
            curvature = COUNTS * mode.exp() + precision
            mode = mode + ((totals - COUNTS * mode.exp() - precision * (mode - centre)) / curvature).clamp(
                -1, 1
            )
        points = mode + nodes / curvature.sqrt()
        terms = totals * points - COUNTS * points.exp() - precision * (points - centre).square() / 2
        terms = terms + (precision / curvature).log() / 2 + nodes.square() / 2 + weights.log()
        return terms.logsumexp(-1) @ repeats.double()

    return on_grid(log_likelihood)


def errors(draws: dict[str, Tensor], exact: Moments) -> tuple[float, float]:
    """The worst error of a mean in posterior sds, and the worst absolute log ratio of sds."""
    gaps = [abs(float(draws[name].double().mean()) - mean) / sd for name, (mean, sd) in exact.items()]
    ratios = [abs(float((draws[name].double().std() / sd).log())) for name, (_, sd) in exact.items()]
    return max(gaps), max(ratios)


def compare(guide: pa.ScoreGuide, sizes: list[int], seeds: range) -> dict[str, np.ndarray]:
    """Errors (sizes, seeds) of the raw and the recentred draws. Neither uses the likelihood."""
    found = {name: np.zeros((len(sizes), len(seeds))) for name in ("raw", "recentred")}
    for row, groups in enumerate(sizes):
        for column, seed in enumerate(seeds):
            y = simulate(groups, seed)
            exact = reference(y)
            for name, refine in (("raw", False), ("recentred", True)):
                mcmc = pa.Amortized(guide, refine=refine, check=False, local_sites=False, seed=seed)
                with warnings.catch_warnings(action="default" if refine else "ignore"):
                    mcmc.run(y)
                found[name][row, column] = errors(mcmc.get_samples(), exact)[0]
    return found


def plot(sizes: list[int], found: dict[str, np.ndarray], path: str) -> None:
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    for name, gaps in found.items():
        (line,) = axes.loglog(sizes, np.median(gaps, 1), label=f"{name} (median)")
        axes.loglog(sizes, gaps, ".", color=line.get_color(), alpha=0.5)
    axes.set(xlabel="groups", ylabel="worst error of a global mean, in posterior sds")
    axes.legend()
    figure.savefig(path, dpi=110)


def main(path: str = "many_groups.png") -> None:
    guide = pa.ScoreGuide(model, compose="groups").fit((simulate(250_000, 0),), seed=0)
    mcmc = pa.Amortized(guide, local_sites=False, seed=0)
    mcmc.run(simulate(250_000, 0))
    mcmc.summary()
    sizes = [10, 100, 1000, 10_000, 250_000]
    plot(sizes, compare(guide, sizes, range(3)), path)


if __name__ == "__main__":
    main(*sys.argv[1:])
