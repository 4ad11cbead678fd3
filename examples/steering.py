"""Constrain the robot arm after training: "elbow up", and a nearly straight second joint.

    python -m examples.steering

The arm has no likelihood. Each row of the plot is a constraint, with the rejection reference on the right.
"""

import math

import matplotlib.pyplot as plt
import pyro
import torch
from torch import Tensor
from torch.nn import functional

import pyro_amortize as pa
from examples.robot_arm import TARGET, draw_arms, model, rejection_reference

# A pose is allowed where its margin is not negative.
MARGINS = {
    "elbow up": lambda pose: pose[..., 1].sin(),
    "|a2| <= 0.5": lambda pose: 0.5 - pose[..., 2].abs(),
}
STEEPNESS = 20.0


def steer(guide, margin, count: int) -> dict[str, Tensor]:
    def constraint(draw):
        return torch.where(margin(draw["pose"]) >= 0, 0.0, -math.inf)

    def penalty(draw):  # plain guidance needs a gradient
        return functional.logsigmoid(STEEPNESS * margin(draw["pose"]))

    runs = {
        "unguided": pa.Amortized(guide, count, seed=0),
        "uncorrected": pa.Amortized(guide, count, tilt=penalty, guidance="uncorrected", seed=0),
        "corrected": pa.Amortized(guide, count, tilt=constraint, seed=0),
    }
    for mcmc in runs.values():
        mcmc.run(TARGET)
    return {name: mcmc.get_samples()["pose"] for name, mcmc in runs.items()}


def reference(margin, count: int) -> Tensor:
    kept = torch.zeros(0, 4)
    while len(kept) < count:
        poses = rejection_reference(count // 2)
        kept = torch.cat([kept, poses[margin(poses) >= 0]])
    return kept[:count]


def plot(guide, path: str, count: int = 150) -> None:
    figure, axes = plt.subplots(2, 4, figsize=(10, 8), sharex=True, sharey=True, layout="constrained")
    for row, (constraint, margin) in zip(axes, MARGINS.items(), strict=True):
        found = steer(guide, margin, count) | {"reference": reference(margin, count)}
        for axis, (name, poses) in zip(row, found.items(), strict=True):
            draw_arms(axis, poses, f"{name}\n{(margin(poses) >= 0).float().mean():.0%} allowed")
        row[0].set_ylabel(f"{constraint}\nheight")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    plot(pa.ScoreGuide(model).fit((TARGET,), seed=0), "steering.png")
    print("Saved steering.png")
