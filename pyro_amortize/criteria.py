"""The thresholds of every verdict."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Criteria:
    """Every threshold that decides a verdict.

    Attributes:
        suspect_outlier_p: Data this atypical may have a mode that the guide never saw, so modes are searched.
        min_outlier_p: Data more atypical fail, where there is no density to correct them.
        max_interval_misses: A guide is overconfident if its 90% intervals clearly miss a larger share of
            held-out truths. `calibration_false_alarms` is the level of that test.
        min_stored_gap: Between the distribution functions of stored simulations and the model's, which is
            too small to matter. `stored_false_alarms` is the level of that test.
        max_missed: The share of held-out simulations whose truth a guide may miss and still be trusted.
        max_lost_mass: The share of a held-out posterior that such a guide may lack.
        max_edge_share: The share of uncorrected draws that may lie at the edge of a truncated prior.
        max_tilt_shift: How many of the guide's sds a tilt may move draws that no density corrects.
        max_disagreement: How many sds apart two members of an ensemble may lie, in any coordinate. Where
            more is usual on held-out simulations, the limit is that, up to `max_usual_disagreement`.
        max_start_shift: How many sds a hyperparameter may lie from where a guide starts its chains. Beyond
            it the data are unlike the guide's, so modes are searched.
        max_untrained_share: The share of draws that may use a learned likelihood beyond its trained range.
        max_out_of_reach: The share of a compositional guide's draws that may lie beyond its training.
        max_recentred_shift: How many posterior sds they may lie from where they were recentred.
        max_recentring_noise: The error, in posterior sds, that the recentring's simulations may leave.
        max_claimed_sd_ratio: Between the sds that the learned likelihood claims and simulations confirm.
        mode_valley, max_other_mode_share: Another mode is this share of draws beyond a valley this deep.
        min_ess: Of weights or chains. At 400 a mean's standard error is 0.05 sd.
        min_ess_share: The weights' effective number must also be this share of the returned draws.
        min_proposals: Fewer cannot show the tail of the weights.
        max_pareto_k: The limit on k-hat for many proposals; for few it is lower.
        max_poor_pareto_k: The limit on k-hat below `fair_efficiency`.
        min_fit_efficiency: A proposal that never saw the model's simulations must fit this well. A poor one
            can miss the neck of a funnel and still show a low k-hat.
        doubtful_efficiency: A pass below it, with no search for modes, gets a second opinion.
        max_modes: A search that finds more has probably missed others.
        max_mode_gap: Fits to a group that end further apart, in sds, are different modes.
        max_label_gap: The nats by which permuting labels may change a density that counts as symmetric.
        max_unseen_share: Of the scouts' points, that may weigh far more than any of an importance sample.
        max_mode_weight_error: The standard error of a separate mode's share. 400 draws give at most this.
        negligible_mode: A mode with this many nats less mass than the guide's own is ignored.
        max_mode_weight: A guide lacks a mode whose log weight is this far above the log evidence.
        max_r_hat: Nested R-hat.
        divergent_energy: A larger error in a trajectory's energy is a divergence.
        max_divergent_share: Of all transitions.
        max_log_widening: How much shorter steps may raise a log sd, where any transition diverged.
        min_floats_in_sd: The fewest distinct floats within one sd of a posterior.
        max_density_rounding: The largest gap between floats, in nats, at the size of the log density.
        max_rounding_noise: A density that jumps by more nats between neighbouring floats is an artefact.
        max_raw_mean_gap: Between a guide's own draws and corrected ones, in sds.
        max_raw_log_sd_gap: The same for their log sds.
        max_raw_allowance: The most that Monte Carlo error adds to those two limits.
    """

    suspect_outlier_p: float = 0.005
    min_outlier_p: float = 0.005
    max_interval_misses: float = 0.2
    calibration_false_alarms: float = 0.01
    min_stored_gap: float = 0.03
    stored_false_alarms: float = 1e-4
    max_missed: float = 0.02
    max_lost_mass: float = 0.02
    max_edge_share: float = 0.03
    max_tilt_shift: float = 5.0
    max_disagreement: float = 0.5
    max_usual_disagreement: float = 1.0
    max_start_shift: float = 10.0
    max_untrained_share: float = 0.05

    max_out_of_reach: float = 0.02
    max_recentred_shift: float = 10.0
    max_recentring_noise: float = 0.5
    max_claimed_sd_ratio: float = 1.5
    mode_valley: float = 3.0
    max_other_mode_share: float = 0.02

    min_ess: float = 400
    min_ess_share: float = 0.1
    min_proposals: int = 1000
    max_pareto_k: float = 0.7
    max_poor_pareto_k: float = 0.5
    fair_efficiency: float = 0.5
    min_fit_efficiency: float = 0.25
    doubtful_efficiency: float = 1 / 3
    max_modes: int = 12
    max_mode_gap: float = 2.0
    max_unseen_share: float = 0.005
    max_mode_weight_error: float = 0.025
    negligible_mode: float = 5.0
    max_mode_weight: float = 10.0
    max_label_gap: float = 0.01

    max_r_hat: float = 1.01
    divergent_energy: float = 1000.0
    max_divergent_share: float = 0.001
    max_log_widening: float = 0.08

    min_floats_in_sd: float = 4.0
    max_density_rounding: float = 1.0
    max_rounding_noise: float = 1.0

    max_raw_mean_gap: float = 0.16
    max_raw_log_sd_gap: float = 0.14
    max_raw_allowance: float = 0.12


CRITERIA = Criteria()
