from types import SimpleNamespace

import pytest

from pyro_amortize.diagnostics import plot_training


def test_each_stage_is_drawn_and_a_huge_first_loss_is_cut_off():
    history = [
        SimpleNamespace(
            step=step,
            loss=1 / step if step else 1e6,
            validation_loss=0.5 if step % 10 == 9 else None,
            stage="head" if step < 20 else "flow",
        )
        for step in range(40)
    ]
    ax = plot_training(SimpleNamespace(history=history))
    lines = {line.get_label(): list(line.get_xdata()) for line in ax.lines}
    assert lines["flow: validation"] == [29, 39] and lines["head: training"] == list(range(20))
    assert ax.get_ylim()[1] < 2


def test_an_untrained_guide_says_so():
    with pytest.raises(ValueError, match="no training history"):
        plot_training(SimpleNamespace(history=[]))
