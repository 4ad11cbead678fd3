"""What each aid to training is worth: a flow guide on few simulations, with one aid taken away at a time.

    python -m examples.benchmarks.ablations <data folder>/sbibm

The score is the mean raw log density of the true parameters on 500 new simulations, so higher is better.
"""

import argparse
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table
from examples.benchmarks.sbibm_tasks import load_task
from pyro_amortize.amortizers.emulated import EmulatedAmortizer
from pyro_amortize.networks.factors import WhitenedFactor
from pyro_amortize.training.soap import Rotation
from pyro_amortize.workflow.surrogate_trial import SurrogateTrial

WITHOUT = {
    "nothing": nullcontext,
    "pretraining": lambda: mock.patch("pyro_amortize.amortizers.posterior.PretrainedFactor", WhitenedFactor),
    "feature selection": lambda: mock.patch(
        "pyro_amortize.networks.factors.needs_selection", lambda *_: False
    ),
    "the unwhitened rival": lambda: mock.patch(
        "pyro_amortize.workflow.posterior_trainer.unwhitened_rival", return_value=None
    ),
    "the surrogate": lambda: mock.patch.object(SurrogateTrial, "may_pay", return_value=False),
    "the emulator": lambda: mock.patch.object(EmulatedAmortizer, "suits", return_value=False),
    "SOAP": lambda: mock.patch.object(Rotation, "suits", return_value=False),
}
# Each task, with the aids that training uses on it.
TASKS = {
    "slcp": ["nothing", "the unwhitened rival", "the surrogate", "SOAP"],
    "bernoulli_glm_raw": ["nothing", "pretraining", "feature selection", "SOAP"],
    "lotka_volterra": ["nothing", "pretraining", "the emulator", "SOAP"],
    "two_moons": ["nothing", "pretraining", "the surrogate", "SOAP"],
}
SIMULATIONS = 2500


@torch.no_grad()
def score(name: str, aid: str, folder: Path) -> float:
    task = load_task(name, folder)
    example = (task.observations[0],)
    with WITHOUT[aid]():
        guide = pa.FlowGuide(task.model, gradients=False)
        guide.fit(example, num_simulations=SIMULATIONS, focus=False, seed=0, disable_progbar=True)
    drawn = pa.Simulator(task.model, example).sample(500, seed=1)
    pairs = zip(drawn["x"], drawn["theta"], strict=True)
    return (
        torch.stack([guide.posterior(x).log_prob({"theta": theta[None]}) for x, theta in pairs]).mean().item()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    print_table(
        [
            {"without": aid}
            | {
                name: cached("ablations", f"{name}, {aid}", partial(score, name, aid, folder))
                if aid in aids
                else ""
                for name, aids in TASKS.items()
            }
            for aid in WITHOUT
        ]
    )
