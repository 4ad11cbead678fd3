"""From a batch of data sets to checked draws: summarise, draw, weigh, and go on where that fails."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.guides.fitting import Trained
from pyro_amortize.guides.targets import posterior_target
from pyro_amortize.program import supports
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import Checked, Proposal, check_raw, refine
from pyro_amortize.refinement.problem import FIGURES

SUSPECT_P = 0.005  # data this atypical may have a mode that the guide never saw
FAILING_P = 0.002  # and these fail, where there is no density to correct them
MOST_MISSED = 0.02


@dataclass
class Answers:
    """`values` are (data sets, draws, *site); `checks` and `summaries` have one row for each data set."""

    values: Values
    checks: dict[str, np.ndarray]
    summaries: Tensor


@dataclass(frozen=True)
class Answerer:
    """A trained guide, the model that its draws are meant for, and how to draw."""

    trained: Trained
    program: Program  # the guide's own model
    target: Program
    num_draws: int
    refine: bool
    check: bool
    solver_steps: int | None
    warmup_steps: int | None

    @property
    def has_density(self) -> bool:
        return self.check and not self.target.structure.no_density

    @torch.no_grad()
    def __call__(self, data: Datasets) -> Answers:
        coverage, own = self.trained.coverage, self.program.adopt(data, self.target)
        q = Conditioned(self.trained.network, self.program, own, self.solver_steps)
        summaries = q.outlier_features()
        outlier_p, in_range = coverage.outlier_p(summaries), coverage.in_range(self.program.structure, own)
        if self.has_density:
            values, checked = self._checked(q, data, (outlier_p < SUSPECT_P) | ~in_range | self._is_doubtful)
            verdict = np.where(checked.passed.cpu().numpy(), "pass", "fail")
            method, figures = np.array(checked.method), checked.figures
        else:
            if self.target is not self.program:
                raise UnsupportedModelError("model= needs a density to weigh the draws by, and check=True.")
            z = q.draw(q.all_rows, self.num_draws)
            values = self.program.complete(data, z)
            failed = (outlier_p < FAILING_P) | ~in_range | ~z.isfinite().flatten(1).all(1)
            failed |= bool(self.trained.findings.changed)
            verdict, method = np.where(failed.cpu().numpy(), "fail", "unchecked"), np.full(len(data), "guide")
            figures = dict.fromkeys(FIGURES, torch.full_like(outlier_p, math.nan))
            figures["ess"] = torch.full_like(outlier_p, self.num_draws)
        numbers = {
            name: value.cpu().double().numpy() for name, value in (figures | {"outlier_p": outlier_p}).items()
        }
        checks = {"method": method, "verdict": verdict, **numbers, "in_range": in_range.cpu().numpy()}
        return Answers(values, checks, summaries)

    @property
    def _is_doubtful(self) -> bool:
        """Whether the guide may lack a mode even for typical data, which weights could not show."""
        findings = self.trained.findings
        return (
            self.target is not self.program
            or not findings.from_prior
            or bool(findings.changed)
            or (findings.missed or 0) > MOST_MISSED
        )

    def _checked(self, q: Conditioned, data: Datasets, suspect: Tensor) -> tuple[Values, Checked]:
        shares_coordinates = self.target is self.program or self._same_coordinates(q.data, data)
        proposal = q.proposal() if shares_coordinates else self._translated(q, data)
        rung = refine if self.refine else check_raw
        checked = rung(
            posterior_target(self.target, data), proposal, suspect, self.num_draws, self.warmup_steps
        )
        if self.refine:
            return self.target.complete(data, checked.draws), checked
        z = checked.draws if shares_coordinates else q.draw(q.all_rows, self.num_draws)
        return self.program.complete(q.data, z), checked

    def _same_coordinates(self, own: Datasets, data: Datasets) -> bool:
        if self.program.structure.moving or self.target.structure.moving:
            return False
        return all(
            supports.is_same(site.support, data.layout.latent[name].support)
            for name, site in own.layout.latent.items()
        )

    def _translated(self, q: Conditioned, data: Datasets) -> Proposal:
        """Starts in the target's coordinates. Weights could not see beyond the guide's support."""

        def draw(rows: Tensor, n: int) -> Tensor:
            values = self.program.constrain(q.data[rows], q.draw(rows, n))[0]
            z = self.target.unconstrain(data[rows], values)
            return torch.where(z.isfinite(), z, torch.randn_like(z))

        return Proposal(draw, None)
