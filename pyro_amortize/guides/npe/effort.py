"""How large the batches are and how many steps training takes.

Steps are planned from the work that they hold and not from the clock, so that a busy machine trains
the same guide. The unit is that of `LogDensity.cost`, about a second of one CPU core.
"""

import math

from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.nn.estimators import Regime
from pyro_amortize.training.examples import Batch, size_of

MAX_BATCH, MIN_BATCH = 256, 16
STEP_OVERHEAD, WORK_IN_A_BATCH = 0.01, 0.012
WORK_OF_AN_EXAMPLE, WORK_OF_A_GROUP = 8e-6, 1.6e-5
WORK_OF_AN_OWN_VALUE = 3e-7  # a guess, for a site that the user's module reads
PLAIN_WORK, RESIZED_WORK, RICH_WORK = 40.0, 75.0, 160.0  # a rich model has groups, a series or an image
FIRST_RUN_WORK = 5.0  # of the first run of the optimiser; each later run is twice as long
STEPS_PER_ROOT_SIMULATION = 32
PRETRAINED_STEPS = 26, 6000  # in each of the two stages: for each root of the simulations, and at most


def example_work(amortizer: PosteriorAmortizer, examples: Batch) -> float:
    networks = amortizer.encoder.config.networks.items()
    rows = sum(summary.row_work * _rows(amortizer, examples, index) for index, summary in networks)
    rows += WORK_OF_AN_OWN_VALUE * sum(
        value[0].numel() for name, value in examples.items() if name[:4] == "site"
    )
    groups = examples["group_features"].shape[1] if amortizer.local else 0
    return WORK_OF_AN_EXAMPLE + rows + WORK_OF_A_GROUP * groups


def _rows(amortizer: PosteriorAmortizer, examples: Batch, index: str) -> float:
    """A network for series leaves out the padding that a whole batch has."""
    present, table = examples[f"present{index}"], amortizer.encoder.tables[int(index)]
    is_cropped = table.is_ragged and table.form == "series"
    return float(present[:1000].sum(1).double().quantile(0.95)) / 2 if is_cropped else present.shape[1]


def batch_size(amortizer: PosteriorAmortizer, examples: Batch) -> int:
    return min(max(int(WORK_IN_A_BATCH / example_work(amortizer, examples)), MIN_BATCH), MAX_BATCH)


def step_work(amortizer: PosteriorAmortizer, pool: list[Batch]) -> float:
    """Of the average step. Each shape gets steps in proportion to its examples."""
    total = sum(size_of(part) * batch_size(amortizer, part) * example_work(amortizer, part) for part in pool)
    return STEP_OVERHEAD * len(amortizer.estimators) + total / sum(map(size_of, pool))


def first_run_steps(amortizer: PosteriorAmortizer, pool: list[Batch]) -> int:
    return int(FIRST_RUN_WORK / step_work(amortizer, pool)) + 1


def planned_steps(amortizer: PosteriorAmortizer, pool: list[Batch], count: int | None, work: float) -> float:
    """The most steps for a flow, on `count` examples or for so much `work` on fresh ones."""
    steps = work / step_work(amortizer, pool)
    if count is None:
        return steps
    if amortizer.main.pretraining():
        return plain_steps(count)
    return min(STEPS_PER_ROOT_SIMULATION * math.sqrt(count), 7 * steps)


def plain_steps(count: int | None) -> float:
    """The most steps for a network that reads only fixed features, on `count` examples."""
    rate, most = PRETRAINED_STEPS
    return min(rate * math.sqrt(count or math.inf), most)


def estimator_effort(amortizer: PosteriorAmortizer, regime: Regime) -> float:
    """A slow learner takes more steps than a flow, but fewer more on reused simulations."""
    effort = amortizer.main.estimator.settings.effort
    return effort if regime.num_simulations is None else max(effort / 2, 1)
