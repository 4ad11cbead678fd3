"""Whether a guide's raw intervals hold the true latents of held-out simulations as often as they should."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy import stats
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides.amortizer import Amortizer, Conditioned
from pyro_amortize.guides.assessment import in_time
from pyro_amortize.program.layout import join
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.joint import JointDraws

DRAWS = 39  # a right posterior puts the truth between the second and the last but one in 90% of the cases
MOST, FEWEST, ELEMENTS = 400, 24, 2**20  # simulations, and their values in all
MAX_PARTS = 16
MAX_APART = 16  # a larger site's values are judged together


@dataclass(frozen=True)
class Calibration:
    """`coverage` is the least share of truths inside the 90% intervals, at `site`, in `count` simulations."""

    coverage: float
    site: str
    count: int
    is_overconfident: bool


@torch.no_grad()
def calibrate_held_out(
    rng: Generator,
    amortizer: Amortizer[Conditioned],
    program: Program,
    held_out: Sequence[JointDraws],
    budget: Budget,
    most: int = MOST,
) -> Calibration:
    """On at most so many simulations."""
    effort = max((estimator.settings.effort for estimator in amortizer.estimators), default=1)
    count = max(min(most / effort, ELEMENTS / program.example.elements), FEWEST)
    held_out = held_out[:MAX_PARTS]
    share = count / sum(map(len, held_out))
    parts = [part[: math.ceil(share * len(part))] for part in held_out]
    latent = program.example.layout.latent
    # A site whose size varies has no single values to follow.
    apart = [
        name
        for name, site in latent.items()
        if site.shape.numel() <= MAX_APART
        and all(p.data.layout.latent[name].shape == site.shape for p in parts)
    ]

    def misses(part: JointDraws) -> dict[str, Tensor]:
        z = amortizer(JointDensity(program, part.data, compile=False)).q.sample(rng, DRAWS)
        found = {}
        for name, value in program.constrain_static(part.data, torch.cat([part.z[:, :1], z], 1))[0].items():
            truth, draws = value.reshape(len(part), 1 + DRAWS, -1).tensor_split([1], 1)
            is_missed = ((draws <= truth).sum(1) < 2) | ((draws >= truth).sum(1) < 2)
            found[name] = is_missed.double() if name in apart else is_missed.double().mean(1, keepdim=True)
        return found

    missed = {name: rows for name, rows in join(in_time(misses, parts, budget)).items() if rows.numel()}
    site = max(missed, key=lambda name: float(missed[name].mean(0).nan_to_num().max()))
    worst, count = float(missed[site].sum(0).nan_to_num().max()), len(missed[site])
    tests = sum(rows.shape[1] for rows in missed.values())
    p = stats.binom.sf(round(worst) - 1, count, CRITERIA.max_interval_misses)
    return Calibration(1 - worst / count, site, count, bool(p < CRITERIA.calibration_false_alarms / tests))
