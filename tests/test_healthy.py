"""The false alarm rate that `docs/checks.md` states."""

from logs import flagged
from simulated import healthy_run

import rlgroup_frames as rf


def test_healthy_runs_stay_quiet(tmp_path):
    warned = {}
    for seed in range(200):
        found = flagged(rf.audit(healthy_run(tmp_path / str(seed), seed)))
        assert "error" not in found.values(), (seed, found)
        if names := [n for n, level in found.items() if level == "warning" and n != "flat-groups"]:
            warned[seed] = names
    print(f"{len(warned)} of 200 runs have a warning other than flat-groups: {warned}")
    assert len(warned) <= 4, warned
