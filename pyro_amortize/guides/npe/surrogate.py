"""A learned simulator, q(z) q(data | z), that stands in for the real one when its simulations run out.

The data given the latents are often far easier to learn than the reverse (Papamakarios et al. 2019,
https://arxiv.org/abs/1805.07226), and each row of a set is one more example of them.
"""

import copy
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn import functional

from pyro_amortize.budget import Budget
from pyro_amortize.guides import assessment
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.guides.npe.training import Training
from pyro_amortize.nn.conditional import Conditional
from pyro_amortize.nn.encoder import Inputs
from pyro_amortize.nn.tables import Rows
from pyro_amortize.program.layout import join
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.summaries.layers import Scaler
from pyro_amortize.training.examples import Batch, Examples, cut, merged, size_of
from pyro_amortize.training.stages import frozen

MIN_SIMULATIONS = 1000  # with fewer, a surrogate is worse than the guide
MIN_EPOCHS = 20  # a guide that passes over its simulations less often is short of steps, not of simulations
COPIES, EPOCHS = 3, 3  # in a pool: learned simulations for each real one, and the least passes over it
PRIOR_EFFORT = 0.1  # the steps for q(z), beside those for q(data | z)
VALIDATED_ROWS = 4096
MAX_COLUMNS = 16  # of the latents, and of a row of data

Pairs = dict[str, Tensor]  # the arguments "given" and "values" of a `Conditional`


def try_surrogate(training: Training) -> None:
    """Train the guide further, on the real simulations among ever new ones from a `Surrogate`.

    A surrogate can be wrong, so the new weights stay only if real held-out simulations favour them.
    """
    fit, base, train_set = training.fit, training.base, training.source.train_set
    total = sum(size_of(part) * effort.batch_size(base, part) for part in training.train_set)
    if not _may_gain(training, mean_batch := total / sum(map(size_of, training.train_set))):
        return
    surrogate = _trained_surrogate(training)

    def refill(rng: Generator) -> list[Batch]:
        return merged(training.train_set + [surrogate.simulate(rng, part, COPIES) for part in train_set])

    epochs = round(EPOCHS * effort.MAX_BATCH / mean_batch)  # large data sets are slow to draw
    examples = replace(training.examples, pool=[], count=None, refill=refill, epochs=epochs)
    earlier, is_kept = copy.deepcopy(base), False
    try:
        training.train(base, "surrogate", training.steps, fit.options.budget.share(0.6), examples)
        gain = assessment.mean_gain(*map(training.own_log_densities, (base, earlier)))
        fit.report.gains["surrogate"], is_kept = gain, training.is_better(base, earlier, gain > 0)
    finally:
        if not is_kept:
            base.load_state_dict(earlier.state_dict())
    if is_kept:
        training.assess()


def _may_gain(training: Training, mean_batch: float) -> bool:
    options, count = training.fit.options, training.regime.num_simulations or 0
    if count < MIN_SIMULATIONS or training.source.kind == "density" or options.is_provisional:
        return False
    steps = training.steps / effort.estimator_effort(training.base, training.regime)
    is_overfitted = steps * mean_batch >= MIN_EPOCHS * count
    return is_overfitted and not options.planning_budget.is_late and bool(learnable_columns(training.base))


def _trained_surrogate(training: Training) -> "Surrogate":
    fit, source = training.fit, training.source
    surrogate = Surrogate(fit.rng, training.base, source.train_set, fit.time_share(0.05))
    networks = {"surrogate prior": surrogate.prior, "surrogate likelihood": surrogate.likelihood}
    sides = surrogate.pairs(source.train_set), surrogate.pairs(source.held_out)
    for (stage, network), share, pairs, held in zip(networks.items(), (PRIOR_EFFORT, 1), *sides, strict=True):
        pool, held_out = network.examples(fit.rng, **pairs), network.examples(fit.rng, **held)
        examples = Examples(
            [pool], cut([held_out], VALIDATED_ROWS)[:1], lambda _: effort.MAX_BATCH, size_of(pool)
        )
        steps, first = (
            fit.options.capped(share * effort.plain_steps(source.count)),
            network.factor.pretraining(),
        )
        assert first is not None
        fit.stages.run(f"{stage} pretraining", first, examples, steps, fit.options.budget.share(0.1 * share))
        with frozen(first.parameters()):
            fit.stages.run(stage, network, examples, steps, fit.options.budget.share(0.2 * share))
    return surrogate


def learnable_columns(base: PosteriorAmortizer) -> list[int]:
    """The columns of the last table that a surrogate must draw. There are none where no surrogate suits."""
    vector, last = base.encoder.tables[0], base.encoder.tables[-1]
    columns = list(range(last.covariates, last.columns))
    if base.encoder.config.own_sites or last.is_ragged or last.is_robust or last.centres_gaps:
        return []
    if last is vector:
        columns = [column for column in columns if base.main.preconditioner.is_relevant(column)]
    elif last.form != "set" or len(base.encoder.tables) > 2 or vector.columns > vector.covariates:
        return []
    is_small = max(len(columns), base.main.size) <= MAX_COLUMNS
    return columns if is_small and not base.local and not base.categories else []


class Surrogate:
    """Takes the covariates and sizes of real simulations, and draws new latents and data for them.

    Attributes:
        prior, likelihood: q(z | covariates), and q(row | z, covariates). They start untrained.
    """

    def __init__(
        self, rng: Generator, base: PosteriorAmortizer, train_set: list[JointDraws], budget: Budget
    ) -> None:
        self.encoder, self.columns = base.encoder, learnable_columns(base)
        z = torch.cat([part.z[:, 0] for part in train_set])
        self.scaler = Scaler(z.shape[1]).to(z.device)
        self.scaler.fit(z)
        self.prior, self.likelihood = (
            Conditional(rng, **pairs, budget=budget) for pairs in self.pairs(train_set)
        )

    def pairs(self, parts: list[JointDraws]) -> tuple[Pairs, Pairs]:
        """What `prior` and `likelihood` learn from."""
        priors, likelihoods = [], []
        for part in parts:
            tables, z = self.encoder.extract(part.data), part.z[:, 0].double()
            rows = tables[-1].values[tables[-1].present][:, self.columns]
            priors.append({"given": self._shared_covariates(tables), "values": z})
            likelihoods.append({"given": self._given(tables, z), "values": rows})
        return join(priors), join(likelihoods)

    def simulate(self, rng: Generator, real: JointDraws, copies: int) -> Inputs:
        """So many new examples for each real one, as the encoder would prepare them."""
        tables = self.encoder.extract(real.data[torch.arange(len(real), device=real.z.device).repeat(copies)])
        z = self.prior.sample(rng, self._shared_covariates(tables))
        values, present = tables[-1].values, tables[-1].present
        rows = values[present]
        rows[:, self.columns] = self.likelihood.sample(rng, self._given(tables, z))
        values[present] = rows
        return self.encoder.prepare_rows(tables) | {"z": z[:, None].to(real.z.dtype)}

    def _shared_covariates(self, tables: list[Rows]) -> Tensor:
        """With a last column of zeros, since a network needs an input."""
        return functional.pad(tables[0].values[:, 0, : self.encoder.tables[0].covariates], (0, 1))

    def _given(self, tables: list[Rows], z: Tensor) -> Tensor:
        """For each row that is present, the latents and the covariates."""
        own, scaled = tables[-1], self.scaler(z)
        shared = [scaled, torch.special.ndtr(scaled)]  # a latent on an interval is linear in the second
        if len(tables) > 1:
            shared.append(self._shared_covariates(tables)[:, :-1])
        repeated = torch.cat(shared, 1)[:, None].expand(-1, own.values.shape[1], -1)
        return torch.cat([repeated, own.values[..., : self.encoder.tables[-1].covariates]], 2)[own.present]
