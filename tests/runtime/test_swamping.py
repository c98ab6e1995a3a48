"""The warning that privacy's noise is longer than any update."""

import numpy as np
import pytest

from fedext.strategies import FADAS, FedBuff, FedOpt, Privacy
from tests.helpers import play

BUDGET = Privacy(epsilon=4.377178, clip_norm=3, participations=4)  # for which z is 2


@pytest.mark.parametrize(
    ("make", "size"),
    [(FedOpt, 8), (FedBuff, 2), (FADAS, 5), (lambda privacy: FedBuff(6, privacy=privacy), 6)],
)
def test_it_gives_the_noise_that_a_weight_then_gets(make, size, caplog):
    play(make(privacy=BUDGET), [1] * 8, model=np.zeros(30), num_rounds=2)
    assert caplog.text.count("will swamp") == 1
    assert f"K = {size} in a version, each weight gets noise of {2 * 3 / size:.3g} " in caplog.text
    assert "until K is 11." in caplog.text  # 2 * sqrt(30) = 10.95


@pytest.mark.parametrize(("epsilon", "warns"), [(8, False), (2, False), (0.5, True)])
def test_the_settings_of_the_study_that_learn_well_get_none(epsilon, warns, caplog):
    """z is 0.85, 2.8 and 9.9, and 200 / sqrt(1970) is 4.5."""
    strategy = FedBuff(200, privacy=Privacy(epsilon=epsilon, clip_norm=0.5, participations=2))
    play(strategy, [1] * 200, model=np.zeros(1970), num_rounds=1)
    assert ("will swamp" in caplog.text) is warns
