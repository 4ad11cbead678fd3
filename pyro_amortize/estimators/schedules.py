"""Noise schedules and prediction targets for score models.

Any diffusion alpha z + sigma noise of whitened data, once divided by its standard deviation, is

    x = cos(angle) z + sin(angle) noise,   tan(angle) = sigma / alpha

(Salimans and Ho 2022, "Progressive Distillation"). So a schedule is a map from t in [0, 1] to an angle:
it says where training and solvers spend their effort. The velocity is v = dx/dangle.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

MIN_NOISE = 1e-3
MAX_NOISE = 80.0

Schedule = Callable[[Tensor], Tensor]
Target = Callable[[Tensor], Tensor]


def cosine(t: Tensor) -> Tensor:
    """Variance preserving: alpha = cos(pi s / 2) (Nichol and Dhariwal 2021), at s = t²."""
    least, most = math.atan(MIN_NOISE), math.atan(MAX_NOISE)
    return least + (most - least) * t.square()


def linear(t: Tensor) -> Tensor:
    """Variance preserving, with a rate rising linearly from 0.1 to 20 (Ho et al. 2020), at s = t²."""
    s = t.square()
    return (torch.expm1(0.1 * s + 9.95 * s.square()) + MIN_NOISE**2).sqrt().atan()


def exploding(t: Tensor) -> Tensor:
    """Variance exploding: sigma grows geometrically (Song et al. 2021)."""
    return (MIN_NOISE * (MAX_NOISE / MIN_NOISE) ** t).atan()


def edm(t: Tensor) -> Tensor:
    """The seventh root of sigma grows linearly (Karras et al. 2022)."""
    least, most = MIN_NOISE ** (1 / 7), MAX_NOISE ** (1 / 7)
    return ((least + (most - least) * t) ** 7).atan()


# A target is the factor from the network's output to v. The loss is taken on the output, so the factor
# also weighs the noise levels. The network predicts only the target's departure from its value for N(0, I).


def v_target(angle: Tensor) -> Tensor:
    """Predict v = cos(angle) noise - sin(angle) z (Salimans and Ho 2022)."""
    return torch.ones_like(angle)


def noise_target(angle: Tensor) -> Tensor:
    """Predict noise = sin(angle) x + cos(angle) v (Ho et al. 2020)."""
    return 1 / angle.cos()


def edm_target(angle: Tensor) -> Tensor:
    """Predict z in units of c_out = sigma s / sqrt(sigma² + s²), with s = 1/2 (Karras et al. 2022)."""
    return -(4 * angle.sin().square() + angle.cos().square()).rsqrt()


SCHEDULES: dict[str, Schedule] = {"cosine": cosine, "linear": linear, "exploding": exploding, "edm": edm}
TARGETS: dict[str, Target] = {"v": v_target, "noise": noise_target, "edm": edm_target}
