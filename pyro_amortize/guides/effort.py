"""How large the batches are and how many steps training takes.

Steps are planned from the work that they hold and not from the clock, so a seed gives the same guide on any
machine. The unit is about a millisecond of one CPU core.
"""

import math
import time

from pyro_amortize.guides.encoder import Inputs
from pyro_amortize.guides.network import Network
from pyro_amortize.guides.supply import size_of
from pyro_amortize.summaries.sets import DeepSetNetwork

LARGEST_BATCH, SMALLEST_BATCH = 256, 16
STEP_OVERHEAD, WORK_IN_A_BATCH = 5.0, 6.0
WORK_OF_A_SET_ROW, WORK_OF_OTHER_ROWS, WORK_OF_A_GROUP = 0.0005, 0.003, 0.008
PLAIN_WORK, RICH_WORK = 20_000, 80_000  # rich: many sizes, groups or a series
STEPS_PER_ROOT_SIMULATION = 50
STAGED_STEPS = 26, 6000  # in each of the two stages: for each root of the simulations, and at most
EFFORT_ON_A_BUDGET = 0.5  # the share of a slow learner's effort that reused simulations get


def example_work(network: Network, examples: Inputs) -> float:
    work = 0.004
    for index, summary in network.encoder.networks.items():
        each = WORK_OF_A_SET_ROW if isinstance(summary, DeepSetNetwork) else WORK_OF_OTHER_ROWS
        work += each * examples[f"rows{index}"].shape[1]
    return work + (WORK_OF_A_GROUP * examples["group_features"].shape[1] if network.local else 0)


def batch_size(network: Network, examples: Inputs) -> int:
    return min(max(int(WORK_IN_A_BATCH / example_work(network, examples)), SMALLEST_BATCH), LARGEST_BATCH)


def planned_steps(network: Network, pool: list[Inputs], stored: int | None, is_rich: bool) -> int:
    batches = [size_of(examples) / batch_size(network, examples) for examples in pool]
    work = sum(size_of(examples) * example_work(network, examples) for examples in pool) / sum(batches)
    overhead = STEP_OVERHEAD * len(network.estimators)
    steps = (RICH_WORK if is_rich else PLAIN_WORK) / (overhead + work)
    if stored is not None:
        rate, most = (STEPS_PER_ROOT_SIMULATION, 7 * steps) if network.main.reader is None else STAGED_STEPS
        steps = min(rate * math.sqrt(stored), most)
    return max(int(steps * estimator_effort(network, stored)), 1)


def estimator_effort(network: Network, stored: int | None) -> float:
    effort = network.main.estimator.recipe.effort
    on_a_budget = stored is not None and network.blueprint.budget is not None
    return max(EFFORT_ON_A_BUDGET * effort, 1) if on_a_budget else effort


class Clock:
    """Shares out `max_seconds`."""

    def __init__(self, max_seconds: float | None) -> None:
        self.began = time.monotonic()
        self.end = None if max_seconds is None else self.began + max_seconds

    def after(self, share: float) -> float | None:
        """The moment when this share of the remaining time is spent."""
        now = time.monotonic()
        return None if self.end is None else now + share * (self.end - now)

    @property
    def remaining(self) -> float:
        return math.inf if self.end is None else self.end - time.monotonic()
