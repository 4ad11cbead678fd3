"""Diagnostics for many short chains, with one value for each data set and coordinate."""

import torch
from torch import Tensor


def nested_r_hat(values: Tensor) -> Tensor:
    """`sqrt(1 + B / W)` for `values (B, superchains, draws, d)`.

    B is the variance of the superchains' means and W the mean variance inside one. The chains of a
    superchain must share a start (Margossian et al. 2024, https://arxiv.org/abs/2110.13017).
    """
    means = values.mean(2, keepdim=True)
    return (1 + means[:, :, 0].var(1) / (values - means).square_().mean((1, 2))).sqrt()


def chain_ess(values: Tensor) -> Tensor:
    """The effective sample size of `values (B, chains, draws, d)`.

    The chains' autocorrelations about their common mean are summed in pairs while these stay positive (Geyer
    1992). Chains that stand apart stay correlated at all lags, so each then counts as one draw.
    """
    chains, draws = values.shape[1:3]
    spectrum = torch.fft.rfft((values - values.mean((1, 2), keepdim=True)).mT, 2 * draws)
    covariance = torch.fft.irfft(torch.view_as_real(spectrum).square().mean(1).sum(-1))[
        ..., : draws + draws % 2
    ]
    pairs = covariance.unflatten(2, (-1, 2)).sum(3) / covariance[..., :1]
    time = 2 * (pairs * (pairs > 0).cumprod(2)).sum(2) - 1
    return (chains * draws / time.clamp_min(1)).nan_to_num(0.0)


def diagnose(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The R-hat and effective sample size of `draws (B, superchains, chains, draws, d)`.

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
