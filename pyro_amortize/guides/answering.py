"""From a batch of data sets to checked draws: summarise, draw, weigh, and go on where that fails."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.guides.fitting import Trained
from pyro_amortize.guides.priors import log_prior_ratio
from pyro_amortize.guides.steering import LEAST_PARTICLES, PILOT, Steering
from pyro_amortize.guides.targets import prior_draws
from pyro_amortize.guides.tilting import Tilt, tilted_target
from pyro_amortize.program import supports
from pyro_amortize.program.execution import UNKNOWN, Values
from pyro_amortize.program.layout import Datasets, Site
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import Checked, Proposal, check_raw, refine
from pyro_amortize.refinement.problem import answer
from pyro_amortize.refinement.raw import agree

SUSPECT_P = 0.005  # data this atypical may have a mode that the guide never saw
FAILING_P = 0.002  # and these fail, where there is no density to correct them
MOST_MISSED = 0.02
WIDE_VALUES = 2**16  # drawn in search of a tilt's support, before the tilt is refused


@dataclass
class Answers:
    """`values` are (data sets, draws, *site); `checks` and `summaries` have one row for each data set."""

    values: Values
    checks: dict[str, np.ndarray]
    summaries: Tensor

    @classmethod
    def of(
        cls,
        values: Values,
        checked: Checked,
        best: str,
        outlier_p: Tensor,
        in_range: Tensor,
        summaries: Tensor,
    ) -> "Answers":
        """`best` is the verdict of those that passed: "pass" needs the model's density."""
        figures = checked.figures | {"outlier_p": outlier_p}
        checks = {
            "method": np.array(checked.method),
            "verdict": np.where(checked.passed.cpu().numpy(), best, "fail"),
            **{name: value.cpu().double().numpy() for name, value in figures.items()},
            "in_range": in_range.cpu().numpy(),
        }
        return cls(values, checks, summaries)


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
    tilt: Tilt | None = None
    strength: float | None = None  # of uncorrected guidance, where that was asked for
    leaves_support: bool = False  # whether the target's prior has mass where the guide can have none

    @property
    def has_density(self) -> bool:
        return self.check and not self.target.structure.no_density

    @torch.no_grad()
    def __call__(self, data: Datasets) -> Answers:
        coverage, own = self.trained.coverage, self.program.adopt(data, self.target)
        q = Conditioned(self.trained.network, self.program, own, self.solver_steps)
        summaries = q.outlier_features()
        outlier_p, in_range = coverage.outlier_p(summaries), coverage.in_range(self.program.structure, own)
        if self.tilt:
            self._require_usable(self.tilt, q)
        if self.has_density and self.strength is None:
            values, checked = self._checked(q, data, (outlier_p < SUSPECT_P) | ~in_range | self._is_doubtful)
            return Answers.of(values, checked, "pass", outlier_p, in_range, summaries)
        checked = self._unchecked(q, data)
        checked.passed &= ~(outlier_p < FAILING_P) & in_range & checked.draws.isfinite().flatten(1).all(1)
        checked.passed &= not (self.trained.findings.changed or self.leaves_support)
        values = self.program.complete(own, checked.draws)
        return Answers.of(values, checked, "unchecked", outlier_p, in_range, summaries)

    def require_layout(self, data: Datasets) -> None:
        self.trained.network.require_layout(data.layout)

    def returned(self, data: Datasets) -> dict[str, Site]:
        """The sites that are drawn."""
        return data.layout.of_kind(*UNKNOWN)

    def _unchecked(self, q: Conditioned, data: Datasets) -> Checked:
        """Draws that owe nothing to the likelihood."""
        rows, count = q.all_rows, self.num_draws
        figures = {"ess": torch.full_like(rows, count)}
        fine = torch.ones_like(rows, dtype=torch.bool)
        if self.tilt is None and self.target is self.program:
            return answer(q.draw(rows, count), "guide", fine, figures)
        steering = self._steering(q, data, self.target is not self.program)
        if self.strength is not None:
            return answer(steering.uncorrected(count, self.strength), "guide", fine, figures)
        if self.refine:
            return steering.corrected(rows, count)
        z, reference = q.draw(rows, max(count, LEAST_PARTICLES)), steering.corrected(rows, LEAST_PARTICLES)
        return answer(z[:, :count], "guide", agree(z, reference), reference.figures | figures)

    def _steering(self, q: Conditioned, data: Datasets, with_priors: bool) -> Steering:
        def log_weight(z: Tensor, rows: Tensor) -> Tensor:
            values = self.program.constrain(q.data[rows], z)[0]
            total = self.tilt(self.target, data[rows], values) if self.tilt else z.new_zeros(z.shape[:2])
            if with_priors:
                total = total + log_prior_ratio(self.program, self.target, q.data[rows], data[rows], values)
            return total

        loops = with_priors and "loop" in (self.program.evaluation.method, self.target.evaluation.method)
        return Steering(q, log_weight, not loops and (self.tilt is None or self.tilt.is_batched))

    def _require_usable(self, tilt: Tilt, q: Conditioned) -> None:
        rows = q.all_rows[:8]
        data, z = q.data[rows], q.draw(rows, PILOT)

        def wide() -> Values:
            count = max(WIDE_VALUES // z[:, 0].numel(), PILOT)
            near = (
                z.mean(1, keepdim=True)
                + 3 * z.std(1, keepdim=True) * z.new_empty(len(z), count, z.shape[2]).normal_()
            )
            return self.program.constrain(data, torch.cat([near, prior_draws(self.program, data, PILOT)], 1))[
                0
            ]

        tilt.require_usable(self.program, data, self.program.constrain(data, z)[0], wide)

    @property
    def _is_doubtful(self) -> bool:
        """Whether the guide may lack a mode even for typical data, which weights could not show."""
        findings = self.trained.findings
        return (
            self.target is not self.program
            or self.tilt is not None
            or not findings.from_prior
            or bool(findings.changed)
            or (findings.missed or 0) > MOST_MISSED
        )

    def _checked(self, q: Conditioned, data: Datasets, suspect: Tensor) -> tuple[Values, Checked]:
        shares_coordinates = self.target is self.program or self._same_coordinates(q.data, data)
        proposal = self._steered(q, data) if self.tilt and self.refine else q.proposal()
        if not shares_coordinates:
            proposal = self._translated(q, data, proposal)
        rung = refine if self.refine else check_raw
        target = tilted_target(self.target, data, self.tilt)
        checked = rung(target, proposal, suspect, self.num_draws, self.warmup_steps)
        if self.refine:
            return self.target.complete(data, checked.draws), checked
        z = checked.draws if shares_coordinates else q.draw(q.all_rows, self.num_draws)
        return self.program.complete(q.data, z), checked

    def _steered(self, q: Conditioned, data: Datasets) -> Proposal:
        """Where the guide's weights fail, the later rungs start from draws that were steered by the tilt."""
        steering = self._steering(q, data, False)
        clouds: dict[int, Tensor] = {}

        def draw(rows: Tensor, n: int) -> Tensor:
            if new := [row for row in rows.tolist() if row not in clouds]:
                clouds.update(zip(new, steering.corrected(rows.new_tensor(new), 1024).draws, strict=True))
            picks = torch.randperm(max(n, 1024), device=rows.device)[:n] % 1024
            return torch.stack([clouds[row][picks] for row in rows.tolist()])

        return replace(q.proposal(), draw=draw)

    def _same_coordinates(self, own: Datasets, data: Datasets) -> bool:
        if self.program.structure.moving or self.target.structure.moving:
            return False
        return all(
            supports.is_same(site.support, data.layout.latent[name].support)
            for name, site in own.layout.latent.items()
        )

    def _translated(self, q: Conditioned, data: Datasets, own: Proposal) -> Proposal:
        """Starts in the target's coordinates. Weights could not see beyond the guide's support."""

        def draw(rows: Tensor, n: int) -> Tensor:
            values = self.program.constrain(q.data[rows], own.draw(rows, n))[0]
            z = self.target.unconstrain(data[rows], values)
            return torch.where(z.isfinite(), z, torch.randn_like(z))

        return Proposal(draw, None)
