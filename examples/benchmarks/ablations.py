"""What each aid to training gains, on few simulations and five seeds.

    python -m examples.benchmarks.ablations <data folder>/sbibm

An aid that is a further stage is scored just before and after that stage. The others are taken away from the
first stage. The scores are the mean raw log density of the true parameters on 500 new simulations, and the
C2ST of the first observation.
"""

import argparse
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import pyro_amortize as pa
from examples import robot_arm
from examples.benchmarks.harness import cached, print_table
from examples.benchmarks.sbibm import quick_c2st
from examples.benchmarks.sbibm_tasks import load_task
from pyro_amortize.budget import Budget
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides import assessment
from pyro_amortize.guides.npe import fit as npe
from pyro_amortize.guides.npe.training import Training
from pyro_amortize.nn.factors import WhitenedFactor
from pyro_amortize.randomness import generator, seeded
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.sources import Simulations
from pyro_amortize.training.soap import Rotation

WITHOUT = {
    "pretraining": lambda: mock.patch("pyro_amortize.guides.npe.network.PretrainedFactor", WhitenedFactor),
    "feature selection": lambda: mock.patch("pyro_amortize.nn.factors.needs_selection", lambda *_: False),
    "SOAP": lambda: mock.patch.object(Rotation, "suits", return_value=False),
}
STAGES = {"no whitening": "try_unwhitened", "surrogate": "try_surrogate", "emulator": "try_emulator"}
TASKS = {
    "robot_arm": ["pretraining", "SOAP"],
    "two_moons": ["pretraining", "SOAP"],
    "slcp": ["SOAP"],
    "slcp_distractors": ["pretraining", "feature selection", "SOAP"],
    "bernoulli_glm_raw": ["pretraining", "feature selection", "SOAP"],
    "lotka_volterra": ["pretraining", "SOAP"],
}
SIMULATIONS, SEEDS, DRAWS = 2000, 5, 2000


def problem(name: str, folder: Path):
    """The guide, its first observation, and that observation's exact draws."""
    if name == "robot_arm":
        with seeded(0):
            reference = cached("ablations", name, lambda: robot_arm.rejection_reference(DRAWS).tolist())
        return pa.FlowMatchingGuide(robot_arm.model), robot_arm.TARGET, torch.tensor(reference)
    task = load_task(name, folder)
    return pa.FlowGuide(task.model, gradients=False), task.observations[0], task.reference[0, :DRAWS]


def scores(training: Training, reference: torch.Tensor) -> list[float]:
    program, amortizer, rng = training.fit.program, training.best, generator(1)
    parts = Simulations(program, Design(program, None, None)).draw(rng, 500)
    log_q = assessment.log_densities(amortizer, program, parts, Budget())
    z = amortizer(JointDensity(program, program.example, False)).q.sample(rng, DRAWS)
    (draws,) = program.constrain_static(program.example, z)[0].values()
    with torch.enable_grad():
        return [assessment.mean_gain(log_q), quick_c2st(reference[None], draws.float(), 800)[0]]


def measure(name: str, without: str | None, seed: int, folder: Path) -> dict[str, list[float]]:
    """The scores after each stage, in order."""
    guide, example, reference = problem(name, folder)
    found = {}

    def first(training):
        if not found:
            found["first"] = scores(training, reference)
        if without:
            raise KeyboardInterrupt

    def scored(run, stage):
        def wrapper(training, *others):
            records = len(training.fit.stages.history)
            run(training, *others)
            if len(training.fit.stages.history) > records:
                found[stage] = scores(training, reference)

        return wrapper

    with ExitStack() as patches:
        patches.enter_context(WITHOUT.get(without, nullcontext)())
        patches.enter_context(mock.patch.object(Training, "assess", first))
        for stage, function in STAGES.items():
            patches.enter_context(mock.patch.object(npe, function, scored(getattr(npe, function), stage)))
        guide.fit((example,), num_simulations=SIMULATIONS, focus=False, seed=seed, disable_progbar=True)
    return found


def gains(name: str, seed: int, folder: Path) -> dict[str, np.ndarray]:
    def run(without):
        return cached(
            "ablations", f"{name}, {without}, {seed}", partial(measure, name, without, seed, folder)
        )

    stages = run(None)
    steps = dict(zip(list(stages)[1:], np.diff(list(stages.values()), axis=0), strict=True))
    return steps | {aid: np.subtract(stages["first"], run(aid)["first"]) for aid in TASKS[name]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    torch.set_flush_denormal(True)
    found = [{name: gains(name, seed, folder) for name in TASKS} for seed in range(SEEDS)]
    rows = []
    for name in TASKS:
        for aid in [*WITHOUT, *STAGES]:
            if values := [seed[name][aid] for seed in found if aid in seed[name]]:
                mean, error = np.mean(values, 0), np.std(values, 0, ddof=1) / len(values) ** 0.5
                nats, c2st = (f"{m:+.2f} ± {e:.2f}" for m, e in zip(mean, error, strict=True))
                rows.append({"aid": aid, "task": name, "nats": nats, "C2ST": c2st})
    print_table(sorted(rows, key=lambda row: row["aid"]))
