"""Diagnostics for many short chains."""

import torch
from torch import Tensor


def nested_r_hat(values: Tensor) -> Tensor:
    """`sqrt(1 + B / W)` for `values (b, superchains, draws, d)`, at its worst over `d`.

    B is the variance of the superchains' means and W the mean variance inside one. The chains of a
    superchain must share a start (Margossian et al. 2024, "Nested R-hat").
    """
    return (1 + values.mean(2).var(1) / values.var(2).mean(1)).sqrt().amax(-1)


def chain_ess(values: Tensor) -> Tensor:
    """The least effective sample size of `values (b, chains, draws, d)`.

    With many chains, the spread of their means measures the Monte Carlo error directly.
    """
    chains, draws = values.shape[1:3]
    ratio = values.flatten(1, 2).var(1) / values.mean(2).var(1)
    return (chains * ratio.amin(-1)).clamp_max(chains * draws).nan_to_num(0.0)


def judge(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The R-hat and effective sample size of `draws (b, superchains, chains, draws, d)`.

    R-hat is the worst over centres and spreads, between superchains and between the run's two halves.
    """
    last = draws[:, :, :, -1:].flatten(1, 2)[:, None]
    middle = last.median(2, keepdim=True).values
    width = (last - middle).abs().median(2, keepdim=True).values
    # As ranks would, this tames heavy tails, but with no sort.
    centres = ((draws - middle) / (2 * width)).asinh()
    half = draws.shape[3] // 2
    r_hats = []
    for values in (centres, centres.abs()):
        halves = torch.stack([values[:, :, :, :half], values[:, :, :, -half:]], 1)
        r_hats += [nested_r_hat(values.flatten(2, 3)), nested_r_hat(halves.flatten(2, 4))]
    return torch.stack(r_hats).amax(0).nan_to_num(torch.inf, torch.inf), chain_ess(centres.flatten(1, 2))
