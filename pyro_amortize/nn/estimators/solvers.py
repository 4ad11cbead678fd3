"""Fixed-step solvers. A step moves x from one time to another, given the velocity field(x, time)."""

from collections.abc import Callable

from torch import Generator, Tensor

from pyro_amortize.randomness import normal_like

Field = Callable[[Tensor, Tensor], Tensor]
Step = Callable[[Field, Tensor, Tensor, Tensor], Tensor]


def euler(field: Field, x: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """First order, with one call."""
    return x + (end - start) * field(x, start)


def midpoint(field: Field, x: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Second order, with two calls."""
    middle = (start + end) / 2
    return x + (end - start) * field(euler(field, x, start, middle), middle)


def rk4(field: Field, x: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The classical Runge-Kutta step: fourth order, with four calls."""
    size, middle = end - start, (start + end) / 2
    first = field(x, start)
    second = field(x + size / 2 * first, middle)
    third = field(x + size / 2 * second, middle)
    fourth = field(x + size * third, end)
    return x + size / 6 * (first + 2 * (second + third) + fourth)


def reverse_sde(rng: Generator, field: Field, x: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """A stochastic Heun step of the reverse diffusion (Song et al. 2021), with two calls.

    Times are the angles a > b of a score model. The Ornstein-Uhlenbeck part is solved exactly:

        x_b = r x_a + sqrt(1 - r²) noise - 2 v (sin a - sin b) / cos b,   r = cos a / cos b.
    """
    # 1 - r², without the cancellation that float32 suffers at small angles.
    spread = ((start + end).sin() * (start - end).sin()).sqrt()
    free = (start.cos() * x + spread * normal_like(rng, x)) / end.cos()
    reach = 2 * (start.sin() - end.sin()) / end.cos()
    velocity = field(x, start)
    return free - reach * (velocity + field(free - reach * velocity, end)) / 2


ODE_SOLVERS: dict[str, Step] = {"euler": euler, "midpoint": midpoint, "rk4": rk4}
