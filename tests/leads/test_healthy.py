"""Two healthy runs in each of five formats. `make accuracy` audits 200."""

import pytest
from calibration import false_alarms
from logs import first_is_quick


@pytest.mark.parametrize("seed", first_is_quick(range(10)))
def test_a_healthy_run_stays_quiet(tmp_path, seed):
    assert false_alarms(tmp_path / "run", seed) == {}
