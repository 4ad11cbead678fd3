"""A verdict on a guide's own draws."""

import math

import torch
from torch import Tensor

from .ladder import check_sizes, refine
from .mixture import fit_clouds
from .problem import Checked, Proposal, Target, answer

_COMPARED_DRAWS = 2000
# With the allowance for Monte Carlo error, the limits come to about 0.25 sd and 20%.
_MEAN_LIMIT, _LOG_SD_LIMIT, _MOST_ALLOWANCE = 0.16, 0.14, 0.12
_MOST_CORRELATED_DIM = 50


@torch.no_grad()
def check_raw(
    target: Target, proposal: Proposal, suspect: Tensor, num_draws: int, warmup_steps: int | None = None
) -> Checked:
    """Return the guide's own draws, which pass if their moments agree with a passing answer of `refine`.

    A low k-hat says only that draws can be corrected, not that they are right. The figures are those of
    the reference, but for `ess`.
    """
    check_sizes(len(suspect), num_draws, warmup_steps)
    rows = torch.arange(len(suspect), device=suspect.device)
    draws = proposal.draw(rows, max(num_draws, _COMPARED_DRAWS))
    reference = refine(target, proposal, suspect, _COMPARED_DRAWS, warmup_steps)
    figures = reference.figures | {"ess": torch.full_like(reference.figures["ess"], num_draws)}
    return answer(draws[:, :num_draws].contiguous(), "guide", agree(draws, reference), figures)


def agree(draws: Tensor, reference: Checked) -> Tensor:
    """Whether the reference passed, and independent `draws (B, n, d)` have its moments."""
    noise = (1 / draws.shape[1] + 1 / reference.figures["ess"]).sqrt()[:, None]
    means_agree, sds_agree = _compare(draws, reference.draws, noise)
    passed = reference.passed & means_agree & sds_agree
    if 1 < draws.shape[2] <= _MOST_CORRELATED_DIM:
        # Right margins can hide a wrong correlation.
        frame = fit_clouds(reference.draws[:, None])
        passed &= _compare(frame.whiten(draws)[:, 0], frame.whiten(reference.draws)[:, 0], noise)[1]
    return passed


def _compare(draws: Tensor, reference: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Whether all means agree, and whether all sds do. `noise` is the standard error of a gap, in sds."""
    mean, sd = reference.mean(1, keepdim=True), reference.std(1, keepdim=True)
    kurtosis = ((reference - mean) / sd).square().square().mean(1)
    standard = (draws - mean) / sd
    # The largest of d errors is about this many standard errors.
    largest = noise * math.sqrt(2 * math.log(4 * draws.shape[2]))
    mean_limit = _MEAN_LIMIT + largest.clamp_max(_MOST_ALLOWANCE)
    sd_limit = _LOG_SD_LIMIT + (largest * (kurtosis - 1).clamp_min(0).sqrt() / 2).clamp_max(_MOST_ALLOWANCE)
    return (standard.mean(1).abs() <= mean_limit).all(1), (standard.std(1).log().abs() <= sd_limit).all(1)
