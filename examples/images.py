"""From a file of simulated images to a calibrated posterior, with no simulator at hand.

    python -m examples.images [simulations.npz]

The file holds `images` (n, height, width), and each one's `radius` and `brightness`. With no argument, one of
noisy spots is written first.
"""

import argparse
from pathlib import Path

import numpy as np
import pyro.distributions as dist

import pyro_amortize as pa

PRIORS = {"radius": dist.Uniform(1.5, 5.0), "brightness": dist.Uniform(1.0, 4.0)}


def spots(rng: np.random.Generator, radius: np.ndarray, brightness: np.ndarray, side: int = 24) -> np.ndarray:
    down, across = np.arange(side) - rng.uniform(6, side - 6, (2, len(radius), 1))
    squares = (down[:, :, None] ** 2 + across[:, None] ** 2) / radius[:, None, None] ** 2
    return brightness[:, None, None] * np.exp(-squares / 2) + rng.normal(0, 0.5, squares.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    path, rng = parser.parse_args().file, np.random.default_rng(0)
    if path is None:
        path, radius, brightness = Path("spots.npz"), rng.uniform(1.5, 5, 5000), rng.uniform(1, 4, 5000)
        np.savez(path, radius=radius, brightness=brightness, images=spots(rng, radius, brightness))

    arrays = np.load(path)
    guide = pa.FlowGuide(pa.from_simulations(PRIORS, arrays)).fit(seed=0)
    print(guide.explain())

    mcmc = pa.Amortized(guide, seed=0)
    print(pa.diagnostics.calibrate(mcmc, seed=0))
    mcmc.run(images=spots(rng, np.array([3.0]), np.array([2.5]), arrays["images"].shape[1])[0])
    print("A new spot, of radius 3 and brightness 2.5:")
    mcmc.summary()


if __name__ == "__main__":
    main()
