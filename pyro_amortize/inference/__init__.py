"""From the user's data sets to a result: `Amortized`, and the tables that it takes."""

from pyro_amortize.inference.amortized import Amortized, collect, last_run, runner_of
from pyro_amortize.inference.frames import split

__all__ = ["Amortized", "collect", "last_run", "runner_of", "split"]
