"""The hook that archives Agent Lightning's rollouts."""

import runpy
import sys
from collections import Counter
from types import SimpleNamespace

from logs import ROOT, read_lines
from sample_logs import FAULTS

import rlgroup_frames as rf


def test_the_hook_archives_a_carried_over_group_under_the_step_that_trains_it(monkeypatch):
    stand_in = SimpleNamespace(AgentLightningSyncClient=None, RolloutHooks=object)
    for name in ("agentlightning", "agentlightning.client", "agentlightning.hooks"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    monkeypatch.setenv("RLGROUP_ARCHIVE", "rollouts.jsonl")
    hook = runpy.run_path(str(ROOT / "rlgroup_frames/hooks/agent_lightning.py"))["Archive"]()

    def finish(self, enqueued_rollout, line):
        record = line["rollout"] | {"metadata": {}}
        rollout = SimpleNamespace(rollout_id=record["rollout_id"], model_dump=lambda mode: record)
        events = [SimpleNamespace(model_dump=event.copy) for event in line["events"]]
        hook.on_succeeded(rollout, {"0": events}, None)

    # The step of the manager that made each recorded call.
    steps = [1] * 11 + [2] * 11 + [3] * 8
    lines = read_lines(FAULTS / "agent-lightning-async-carry-over/rollouts.jsonl")
    for step, line in zip(steps, lines, strict=True):
        name, known = line["rollout"]["rollout_id"], line["rollout"]["metadata"]
        entry = SimpleNamespace(rollout_id=name, step=known["step"], data_id=known["group_id"])
        finish(SimpleNamespace(client=None, _step=step), entry, line)
    assert Counter(rf.read("rollouts.jsonl").rollouts.collect()["step"]) == {1: 8, 2: 8, 3: 8}
