"""Two separate questions about a fit.

Is the inference faithful to the model? `calibrate`, `compare`, `c2st`, `local_c2st`,
`plot_comparison`, `plot_training`.
Is the model adequate for the data? `mmd_test`, `plot_summaries`, `tail_probabilities`, `loo`.
`plot_forest` shows the posteriors of many data sets together.
"""

from pyro_amortize.diagnostics.calibration import calibrate
from pyro_amortize.diagnostics.calibration_report import CalibrationReport
from pyro_amortize.diagnostics.comparison import compare, plot_comparison
from pyro_amortize.diagnostics.cross_validation import loo
from pyro_amortize.diagnostics.forest import plot_forest
from pyro_amortize.diagnostics.local import LocalC2STReport, local_c2st
from pyro_amortize.diagnostics.misspecification import MMDReport, mmd_test, plot_summaries
from pyro_amortize.diagnostics.predictive import PredictiveReport, tail_probabilities
from pyro_amortize.diagnostics.training_curve import plot_training
from pyro_amortize.diagnostics.two_sample import c2st

__all__ = [
    "CalibrationReport",
    "LocalC2STReport",
    "MMDReport",
    "PredictiveReport",
    "c2st",
    "calibrate",
    "compare",
    "local_c2st",
    "loo",
    "mmd_test",
    "plot_comparison",
    "plot_forest",
    "plot_summaries",
    "plot_training",
    "tail_probabilities",
]
