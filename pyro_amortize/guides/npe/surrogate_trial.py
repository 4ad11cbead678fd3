"""More training for a guide whose simulations have run out, on those of a learned simulator."""

import copy
from functools import partial

from pyro_amortize.guides import assessment
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.surrogate import Conditional, Pairs, Surrogate, learnable_columns
from pyro_amortize.guides.npe.trials import Trial
from pyro_amortize.guides.trainer import held_still
from pyro_amortize.training.examples import Batch, cut, merged, size_of, stream

MIN_SIMULATIONS = 1000
MIN_EPOCHS = 20  # a guide that passes over its simulations less often is short of steps, not of simulations
COPIES, EPOCHS = 3, 3  # in a pool: learned simulations for each real one, and the least passes over it
PRIOR_EFFORT = 0.1  # beside the likelihood's
VALIDATED_ROWS = 4096


class SurrogateTrial(Trial):
    """Trains the guide further, on the real simulations among ever new ones from a `Surrogate`.

    A surrogate can be wrong, so the new weights stay only if real held-out simulations favour them.
    """

    @property
    def work(self) -> float:
        return 2 * super().work

    def may_pay(self) -> bool:
        trainer, count = self.trainer, self.trainer.regime.num_simulations or 0
        if count < MIN_SIMULATIONS or self.source.kind == "density" or trainer.options.is_provisional:
            return False
        steps = trainer.planned / effort.estimator_effort(trainer.base, trainer.regime)
        has_time = not trainer.is_short_of(self.work)
        is_overfitted = steps * self._mean_batch() >= MIN_EPOCHS * count
        return has_time and is_overfitted and bool(learnable_columns(trainer.base))

    def run(self) -> bool:
        trainer, base, pilot = self.trainer, self.trainer.base, self.source.pilot
        surrogate, real = self._surrogate(), trainer.prepared(base.encoder, pilot)

        def next_pool() -> list[Batch]:
            return merged(real + [surrogate.simulate(part, COPIES) for part in pilot])

        # Large data sets have small batches, and are dear to draw.
        epochs = round(EPOCHS * effort.MAX_BATCH / self._mean_batch())
        batches = stream(next_pool, epochs, partial(effort.batch_size, base))
        earlier, gain = copy.deepcopy(base), 0.0
        try:
            trainer.train(base, "surrogate", trainer.planned, 0.6, batches)
            self.report.gains["surrogate"] = gain = assessment.mean_gain(*self._scores(base, earlier))
        finally:
            if gain <= 0:
                base.load_state_dict(earlier.state_dict())
        return self._conclude(self.report.whitening, gain > 0)

    def _mean_batch(self) -> float:
        base = self.trainer.base
        pilot = self.trainer.prepared(base.encoder, self.source.pilot)
        return sum(size_of(part) * effort.batch_size(base, part) for part in pilot) / sum(map(size_of, pilot))

    def _surrogate(self) -> Surrogate:
        source = self.source
        surrogate = Surrogate(self.trainer.base, source.pilot, self.trainer.measuring(0.05))
        prior, likelihood = zip(surrogate.pairs(source.pilot), surrogate.pairs(source.held_out), strict=True)
        self._fit("surrogate prior", surrogate.prior, *prior, share=PRIOR_EFFORT)
        self._fit("surrogate likelihood", surrogate.likelihood, *likelihood, share=1.0)
        return surrogate

    def _fit(self, stage: str, network: Conditional, pairs: Pairs, held_out: Pairs, share: float) -> None:
        trainer, examples = self.trainer, network.examples(**pairs)
        optimise = partial(
            trainer.optimise,
            batches=stream(lambda: [examples], 1, lambda _: effort.MAX_BATCH),
            validation=cut([network.examples(**held_out)], VALIDATED_ROWS)[:1],
            steps=trainer.capped(share * effort.plain_steps(self.source.count)),
            num_examples=size_of(examples),
        )
        first = network.factor.pretraining()
        assert first is not None
        optimise(f"{stage} pretraining", first, budget=trainer.budget.share(0.1 * share))
        with held_still(first.parameters()):
            optimise(stage, network, budget=trainer.budget.share(0.2 * share))
