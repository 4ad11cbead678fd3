"""Simulators whose densities are known, but hidden from the package behind `pa.Simulated`.

python -m examples.benchmarks.simulators [trials] [models] [hierarchy]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from examples import drift_diffusion
from examples.benchmarks.harness import RESULTS, cached, log_sd_ratio, mean_error, print_table, timed
from examples.benchmarks.wiener import Wiener

SIZES, SIMULATIONS = (20, 120), 10_000
QUIET = {"seed": 0, "disable_progbar": True}


@dataclass
class Task:
    """Independent trials under uniform priors. `density` is for the references alone."""

    trial: Callable
    density: Callable
    priors: dict[str, tuple[float, float]]

    def model(self, y):
        values = [pyro.sample(name, dist.Uniform(*ends)) for name, ends in self.priors.items()]
        with pyro.plate("trials", len(y)):
            pyro.sample("y", pa.Simulated(self.trial, *values, batched=True), obs=y)

    def datasets(self, count, seed=1):
        rng = np.random.default_rng(seed)
        for size in rng.integers(SIZES[0], SIZES[1] + 1, count):
            y = self.trial(rng, *(np.full(size, rng.uniform(*ends)) for ends in self.priors.values()))
            yield torch.tensor(np.stack(y, -1) if isinstance(y, tuple) else y, dtype=torch.float32)

    def exact(self, y, points=8192):
        """Posterior draws and the log evidence, by Sobol points in a box that shrinks to the posterior."""
        ends = torch.tensor(list(self.priors.values())).T
        box, unit = ends, torch.quasirandom.SobolEngine(len(self.priors), True, seed=0).draw(points)
        for _ in range(3):
            z, share = torch.lerp(*box, unit), (box.diff(dim=0) / ends.diff(dim=0)).prod()
            log_p = self.density(*z.T[..., None]).log_prob(y).sum(1)
            near, margin = z[log_p > log_p.max() - 12], 0.05 * (box[1] - box[0])
            box = torch.stack([near.amin(0) - margin, near.amax(0) + margin]).clamp(*ends)
        draws = z[
            torch.searchsorted(log_p.double().softmax(0).cumsum(0), (torch.arange(20_000) + 0.5) / 20_000)
        ]
        return dict(zip(self.priors, draws.T, strict=True)), log_p.logsumexp(0) + (share / points).log()


def _choice_and_time(rng, skill, speed, spread):
    correct = rng.logistic(skill) > 0
    return correct, rng.lognormal(speed - 0.3 * correct, spread)


@dataclass
class _ChoiceAndTime:
    skill: torch.Tensor
    speed: torch.Tensor
    spread: torch.Tensor

    def log_prob(self, y):
        time = dist.LogNormal(self.speed - 0.3 * y[:, 0], self.spread).log_prob(y[:, 1])
        return dist.Bernoulli(logits=self.skill).log_prob(y[:, 0]) + time


SHAPE, SPEED = {"loc": (-2.0, 2.0), "scale": (0.3, 2.0)}, {"bound": (0.8, 2.5), "delay": (0.1, 0.5)}
TASKS = {
    "normal": Task(np.random.Generator.normal, dist.Normal, SHAPE),
    "Laplace": Task(np.random.Generator.laplace, dist.Laplace, SHAPE),
    "choice and log-normal time": Task(
        _choice_and_time, _ChoiceAndTime, {"skill": (-2.0, 2.0), "speed": (-1.0, 0.5), "spread": (0.2, 0.8)}
    ),
    "drift diffusion": Task(drift_diffusion.trials, Wiener, {"drift": (-2.0, 2.0)} | SPEED),
    "diffusion alone": Task(
        lambda rng, *rest: drift_diffusion.trials(rng, 0 * rest[0], *rest),
        partial(Wiener, torch.zeros(())),
        SPEED,
    ),
}


def trials(name, members):
    """Raw posteriors for 100 data sets, of one guide and of any ensemble that it belongs to."""
    task, guides = TASKS[name], [pa.FlowGuide(TASKS[name].model) for _ in range(members)]
    datasets = list(task.datasets(100))
    whole = pa.EnsembleGuide(guides) if members > 1 else guides[0]
    _, seconds = timed(lambda: whole.fit((datasets[0],), num_simulations=SIMULATIONS, sizes=SIZES, **QUIET))
    references, rows = [task.exact(y)[0] for y in datasets], []
    for guide in dict.fromkeys([guides[0], whole]):
        mcmc = pa.Amortized(guide, 4000, **QUIET)
        mcmc.run_many([(y,) for y in datasets])
        pairs = [(mcmc[index].get_samples(), reference) for index, reference in enumerate(references)]
        errors = [mean_error(*pair) for pair in pairs]
        each = [mean_error(draws, {site: exact[site]}) for draws, exact in pairs for site in exact]
        rows.append(
            {
                "trials": name,
                "guide": "FlowGuide" if guide is guides[0] else f"ensemble of {members}",
                "mean error, each parameter": np.median(each),
                "mean error, worst parameter": np.median(errors),
                "the same, 90th percentile": np.quantile(errors, 0.9),
                "log sd ratio, worst parameter": np.median([log_sd_ratio(*pair) for pair in pairs]),
                "failed": int((np.asarray(mcmc.diagnostics()["verdict"]) == "fail").sum()),
                "CPU s": seconds if guide is whole else seconds / members,
            }
        )
    return rows


def models(*names):
    """Model probabilities for 60 data sets from each model."""
    datasets = [y for seed, name in enumerate(names) for y in TASKS[name].datasets(60, seed)]
    classifier = pa.ModelClassifier({name: TASKS[name].model for name in names})
    _, seconds = timed(
        lambda: classifier.fit((datasets[0],), num_simulations=SIMULATIONS, sizes=SIZES, **QUIET)
    )
    exact = torch.tensor([[TASKS[name].exact(y)[1] for name in names] for y in datasets]).softmax(1).numpy()
    errors = abs(np.array([classifier.probabilities(y) for y in datasets]) - exact).max(1)
    return {
        "models": " or ".join(names),
        "mean error": errors.mean(),
        "largest error": errors.max(),
        "mean error of equal odds": abs(exact - 1 / len(names)).max(1).mean(),
        "CPU s": seconds,
    }


def hierarchy(seed):
    """The example's model of 20 subjects, with a learned likelihood and with the Wiener density."""
    path = RESULTS / "simulators likelihood.safetensors"

    def learn():
        likelihood = pa.LearnedLikelihood(drift_diffusion.trials, drift_diffusion.RANGES, batched=True)
        return timed(lambda: likelihood.fit(**QUIET).save(path))[1]

    training = cached("simulators", "likelihood", learn)
    arguments = drift_diffusion.as_arguments(drift_diffusion.simulate_subjects(20, seed))
    runs = [pa.Amortized(drift_diffusion.hierarchy(kind), 2000, **QUIET) for kind in (pa.load(path), Wiener)]
    seconds = [timed(partial(run.run, *arguments))[1] for run in runs]
    learned, exact = (run.get_samples() for run in runs)
    means = {name: draws for name, draws in exact.items() if name.startswith("mean_")}
    return {
        "data set": seed,
        "mean error, group means": mean_error(learned, means),
        "mean error, all 66 values": mean_error(learned, exact),
        "log sd ratio, group means": log_sd_ratio(learned, means),
        "verdicts, learned and exact": ", ".join(str(run.diagnostics()["verdict"]) for run in runs),
        "CPU s to learn": training,
        "to sample": seconds[0],
        "with the exact density": seconds[1],
    }


PARTS = {
    "trials": (trials, [("Laplace", 1), ("choice and log-normal time", 1), ("drift diffusion", 3)]),
    "models": (models, [("normal", "Laplace"), ("drift diffusion", "diffusion alone")]),
    "hierarchy": (hierarchy, [(0,), (1,), (2,)]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {list(PARTS)}; by default all")
    for part in parser.parse_args().parts or PARTS:
        measure, cases = PARTS[part]
        results = [cached("simulators", f"{part} {case}", partial(measure, *case)) for case in cases]
        print_table([row for rows in results for row in (rows if isinstance(rows, list) else [rows])])
        print()
