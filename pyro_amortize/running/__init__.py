"""From the user's data sets to a stream of checked draws, with any training that they need."""

from pyro_amortize.running.runner import Piece, Runner
from pyro_amortize.workflow.options import Settings

__all__ = ["Piece", "Runner", "Settings"]
