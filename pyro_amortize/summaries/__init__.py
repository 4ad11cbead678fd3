"""Summary networks, which turn the rows of a data set into a vector."""

from pyro_amortize.summaries.base import Summary
from pyro_amortize.summaries.images import ImageCNN
from pyro_amortize.summaries.series import CNN, GRU, TimeTransformer
from pyro_amortize.summaries.sets import DeepSet, SetTransformer

__all__ = ["CNN", "GRU", "DeepSet", "ImageCNN", "SetTransformer", "Summary", "TimeTransformer"]
