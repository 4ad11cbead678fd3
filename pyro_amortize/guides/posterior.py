"""A guide's answer for one data set."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from pyro_amortize.errors import DataError
from pyro_amortize.internals import exclusive
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, log_probs
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program, sum_by_draw
from pyro_amortize.randomness import draw_seed, generator, seeded
from pyro_amortize.samplers.interfaces import Approximation

AUXILIARY_SITE = "_amortized_latent"


class Posterior:
    """The raw q(latents | data) for one data set: nothing here is checked or refined.

    It is also a Pyro guide that ignores its arguments, so `Predictive(model, guide=posterior)` predicts at
    new inputs.
    """

    def __init__(self, program: Program, data: Datasets, q: Approximation) -> None:
        self._program, self._data, self._q = program, data, q

    @exclusive()
    @torch.no_grad()
    def sample(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        """`n` draws, as {site: (n, *site shape)}."""
        rng = generator(seed, self._program.model.device)
        z = self._q.sample(rng, n)
        with seeded(draw_seed(rng)):
            return take(self._program.complete(self._data, z), 0)

    @exclusive()
    def log_prob(self, values: Mapping[str, Any]) -> Tensor:
        """The log density of values of every latent site, which may have leading batch dimensions."""
        self._require_density()
        given, lead = self._read(values)
        program, data, sites = self._program, self._data, self._data.layout.latent
        with torch.random.fork_rng([]):
            z = program.unconstrain(data, given)
        inside = z.isfinite().all(-1)
        for name, site in sites.items():
            if name not in program.structure.dynamic_support:
                inside &= sum_by_draw(~site.support.check(given[name])) == 0
        z = torch.where(inside[..., None], z, 0)
        log_q = self._q.log_prob(z) - sum(program.constrain(data, z)[1].values())
        return torch.where(inside, log_q + self._log_prob_of_rest(given, z), -torch.inf).reshape(lead)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample one auxiliary site, then each latent as a `Delta` that carries its log-Jacobian."""
        program, data, layout = self._program, self._data, self._data.layout
        z = pyro.sample(AUXILIARY_SITE, _Unconstrained(self), infer={"is_auxiliary": True})
        lead, z = z.shape[:-1], z.reshape(1, -1, layout.size)
        values = program.complete(data, z)
        correction = self._log_prob_of_rest(values, z) - sum(program.constrain(data, z)[1].values())
        plates, result = {}, {}
        for name, site in layout.of_kind(*UNKNOWN).items():
            # Under an outer plate the draws already lie left of the model's own plates.
            outer = lead[: max(len(lead) - site.batch_dim, 0)] if lead.numel() > 1 else ()
            value = values[name].reshape((*outer, *site.shape))
            batch_shape = value.shape[: value.dim() - site.event_dim]
            share = correction.reshape((*outer, *[1] * site.batch_dim)) / site.shape[: site.batch_dim].numel()
            delta = dist.Delta(value, share.expand(batch_shape), site.event_dim)
            with ExitStack() as stack:
                for frame in site.frames:
                    if frame.name not in plates:
                        size = site.shape[site.batch_dim + frame.dim] if -frame.dim <= site.batch_dim else 1
                        plates[frame.name] = pyro.plate(frame.name, size, dim=frame.dim)
                    stack.enter_context(plates[frame.name])
                result[name] = pyro.sample(name, delta)
            correction = torch.zeros_like(correction)
        return result

    def _require_density(self) -> None:
        if not self._q.has_density:
            raise NotImplementedError(
                "This guide gives draws but no density, so it has no log_prob and cannot weigh its draws. "
                "Use FlowGuide, ScoreGuide or FlowMatchingGuide for that."
            )

    def _read(self, values: Mapping[str, Any]) -> tuple[Values, torch.Size]:
        given, leads = {}, set()
        for name, site in self._data.layout.of_kind(*UNKNOWN).items():
            if name not in values:
                raise DataError(f"log_prob needs a value for every latent site, and '{name}' has none.")
            value = torch.as_tensor(values[name], device=self._program.model.device).to(site.dtype)
            lead = value.shape[: value.dim() - len(site.shape)]
            leads.add(lead)
            if value.shape != lead + site.shape or len(leads) > 1:
                raise DataError(
                    f"The value for '{name}' has shape {tuple(value.shape)}. It must end in "
                    f"{tuple(site.shape)}, after batch dimensions that all sites share."
                )
            given[name] = value.reshape(1, -1, *site.shape)
        return given, lead

    def _log_prob_of_rest(self, values: Values, z: Tensor) -> Tensor:
        """log p(summed sites | z, data), and the density of any imputed values."""
        program, data = self._program, self._data
        if not data.layout.of_kind(Kind.SUMMED, Kind.IMPUTED):
            return z.new_zeros(z.shape[:2])

        def task(instance: Instance, given: Values) -> Values:
            visits = instance.run(given)
            gaps = {n: v.log_prob() * v.mask for n, v in visits.items() if v.kind is Kind.IMPUTED}
            return log_probs(visits) | gaps

        joint = sum(map(sum_by_draw, program.evaluation.map(task, data, values, z.shape[1]).values()))
        return joint + sum(program.constrain(data, z)[1].values()) - program.log_joint(data, z)


class _Unconstrained(dist.TorchDistribution):
    """The guide's distribution over the vector of unconstrained coordinates."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = False

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        super().__init__(torch.Size(), torch.Size([posterior._data.layout.size]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        q, count = self.posterior._q, torch.Size(sample_shape).numel()
        rng = generator(None, self.posterior._program.model.device)
        # A density belongs to the draws of the deterministic solver.
        z = q.sample_and_log_prob(rng, count)[0] if q.has_density else q.sample(rng, count)
        return z.reshape(*sample_shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        self.posterior._require_density()
        q = self.posterior._q
        return q.log_prob(value.reshape(1, -1, value.shape[-1])).reshape(value.shape[:-1])
