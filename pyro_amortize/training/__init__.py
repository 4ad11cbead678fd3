"""The one training loop."""

from pyro_amortize.training.loop import train
from pyro_amortize.training.schedule import Outcome, Plan, Record

__all__ = ["Outcome", "Plan", "Record", "train"]
