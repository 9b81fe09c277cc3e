"""The results of checks: findings, with their examples and evidence."""

from dataclasses import dataclass
from typing import Literal

import msgspec
import polars as pl

from rlgroup_frames._checks.course import Trend
from rlgroup_frames._settings import SEVERITIES, Settings, Severity

# In the order in which findings are listed.
STATUSES = ("flagged", "passed", "skipped")


class Example(msgspec.Struct, frozen=True):
    """A row of evidence: where it is, and what it shows."""

    run_id: str | None
    split: str | None
    step: int | None
    group_id: str | None
    rollout_id: str | None
    source_file: str | None
    source_line: int | None
    detail: str | None
    data_source: str | None = None


class Finding(msgspec.Struct, kw_only=True):
    """A row of `findings`."""

    name: str
    status: Literal["passed", "flagged", "skipped"]
    severity: Severity
    count: int = 0
    total: int | None = 0
    unit: str
    new: int = 0
    first_step: int | None = None
    message: str = ""
    action: str | None = None
    query: str | None = None
    onset_step: int | None = None
    recent_rate: float | None = None
    trend: Trend | None = None
    explained_by: str | None = None
    # What the log lacks, for a skipped check.
    lack: str | None = None
    examples: list[Example] = []
    # Its severity in the worst run that has new evidence, which may be milder than `severity`.
    new_severity: Severity | None = None

    def tell_extent(self) -> str:
        """Say how much a flagged check found, and from which step."""
        total = "" if self.total is None else f" of {self.total:,}"
        unit = self.unit[:-1] if (self.total or self.count) == 1 else self.unit
        step = self.first_step if self.onset_step is None else self.onset_step
        since = "" if step is None else f", from step {step}"
        if self.trend == "rising":
            since += f", rising to {self.recent_rate:.0%}"
        elif self.trend == "over":
            # Learning can make up for a drop while its cause lasts.
            since += ", since recovered" if self.name == "sudden-change" else ", now over"
        return f"{self.count:,}{total} {unit}{since}"

    def fails(self, settings: Settings) -> bool:
        """Whether it makes the audit exit with 1."""
        if self.status != "flagged" or (settings.only_new and not self.new):
            return False
        severity = (settings.only_new and self.new_severity) or self.severity
        return settings.fail_on in SEVERITIES[SEVERITIES.index(severity) :]


@dataclass
class Checked:
    """The results of all checks, for one run or for several."""

    # Most severe first.
    findings: list[Finding]
    # By the name of each check that ran.
    evidence: dict[str, pl.DataFrame]
