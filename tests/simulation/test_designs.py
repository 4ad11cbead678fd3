import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.designs import Design
from tests.helpers import RNG


def test_a_series_gets_new_schedules_and_keeps_its_rising_counters():
    def model(schedule, y):
        rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
        with pyro.plate("trials", len(y)):
            pyro.sample("y", dist.Normal(rate * schedule.sum(-1).cumsum(0), 1.0), obs=y)

    schedule = torch.stack([torch.arange(40) // 10, torch.rand(40) < 0.3], 1).float()
    ((data, _),) = Design(Program(model, pa.Arguments(schedule, torch.randn(40)), []), None, None).draw(
        RNG, 400
    )
    blocks, stimuli = data.leaves["schedule"].unbind(-1)
    assert (blocks == schedule[:, 0]).all() and set(stimuli.unique().tolist()) == {0, 1}
    assert len(stimuli.unique(dim=0)) > 200 and stimuli.mean(1).std() > 0.03
