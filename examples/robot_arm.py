"""Which poses put a robot arm's hand at a given point? (Kruse et al. 2021, "Benchmarking Invertible
Architectures on Inverse Problems".) The hand's position is a `Delta`, so there is no likelihood.

python examples/robot_arm.py
"""

import argparse
import time

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa

PRIOR_SDS = torch.tensor([0.25, 0.5, 0.5, 0.5])  # of the base's height on its rail, and of three angles
LENGTHS = torch.tensor([0.5, 0.5, 1.0])
TARGET = torch.tensor([0.0, 1.5])  # (height, reach)
GUIDES = {
    guide.__name__: guide
    for guide in (pa.FlowGuide, pa.ScoreGuide, pa.FlowMatchingGuide, pa.ConsistencyGuide)
}


def joints(pose):
    """The (height, reach) of the base, the two joints and the hand: (..., 4, 2)."""
    angles = pose[..., 1:].cumsum(-1)
    heights = torch.cat([pose[..., :1], LENGTHS * angles.sin()], -1)
    reaches = torch.cat([torch.zeros_like(pose[..., :1]), LENGTHS * angles.cos()], -1)
    return torch.stack([heights.cumsum(-1), reaches.cumsum(-1)], -1)


def model(hand=None):
    pose = pyro.sample("pose", dist.Normal(torch.zeros(4), PRIOR_SDS).to_event(1))
    pyro.sample("hand", dist.Delta(joints(pose)[..., -1, :], event_dim=1), obs=hand)


def rejection_reference(count, target=TARGET, radius=0.02):
    """`count` poses from the prior whose hand lies within `radius` of the target."""
    kept, found = torch.empty(count, 4), 0
    for _ in range(20_000):
        # The reach alone rejects most arms, before their heights are drawn.
        angles = PRIOR_SDS[1:, None] * torch.randn(3, 50_000)
        angles = angles[:, (LENGTHS @ angles.cumsum(0).cos() - target[1]).abs() < radius]
        poses = torch.cat([PRIOR_SDS[0] * torch.randn(1, angles.shape[1]), angles]).T
        poses = poses[(joints(poses)[:, -1] - target).norm(dim=1) < radius][: count - found]
        kept[found : found + len(poses)] = poses
        found += len(poses)
        if found == count:
            return kept
    raise ValueError(f"Only {found} of a billion poses reach {target.tolist()}. Use a larger radius.")


def share_bent_up(poses):
    """The weight of one mode: the share of arms whose last link rises to the hand."""
    return (poses[:, 1:].sum(1) > 0).float().mean().item()


def draw_arms(axis, poses, title):
    poses = poses[:150]
    for points, rises in zip(joints(poses), poses[:, 1:].sum(1) > 0, strict=True):
        axis.plot(points[:, 1], points[:, 0], color="C0" if rises else "C1", alpha=0.2, linewidth=1)
    axis.plot(TARGET[1], TARGET[0], "k+", markersize=12)
    axis.set(title=title, xlabel="reach", aspect="equal")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guides", nargs="+", choices=GUIDES, default=list(GUIDES))
    parser.add_argument("--draws", type=int, default=10_000)
    parser.add_argument("--max-seconds", type=float, help="for training each guide")
    options = parser.parse_args()
    pyro.set_rng_seed(0)
    reference = rejection_reference(options.draws)
    panels = 1 + len(options.guides)
    figure, axes = plt.subplots(
        1, panels, figsize=(2.4 * panels, 4), sharex=True, sharey=True, layout="constrained"
    )
    draw_arms(axes[0], reference, "Rejection sampling")
    axes[0].set_ylabel("height")
    print(f"Rejection sampling: {share_bent_up(reference):.0%} in the first mode")
    for axis, name in zip(axes[1:], options.guides, strict=True):
        began = time.process_time()
        guide = GUIDES[name](model).fit((TARGET,), max_seconds=options.max_seconds, seed=0)
        seconds = time.process_time() - began
        mcmc = pa.Amortized(guide, options.draws, seed=0)
        mcmc.run(TARGET)
        poses = mcmc.get_samples()["pose"]
        score = pa.diagnostics.c2st(reference, poses)
        miss = (joints(poses)[:, -1] - TARGET).norm(dim=1).median()
        print(
            f"{name}: C2ST {score:.3f}, {share_bent_up(poses):.0%} in the first mode, median miss "
            f"{miss:.3f}, verdict {mcmc.diagnostics()['verdict']}, trained in {seconds:.0f} CPU seconds",
            flush=True,
        )
        draw_arms(axis, poses, f"{name}\nC2ST {score:.2f}")
    figure.savefig("robot_arm.png", dpi=90)
    print("Saved robot_arm.png")


if __name__ == "__main__":
    main()
