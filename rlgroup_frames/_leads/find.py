"""Find, fold and rank the leads of one run."""

from rlgroup_frames._checks.results import Checked
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._leads.lead import Lead


def find_leads(catalog: Catalog, run_id: str | None, checked: Checked) -> list[Lead]:
    """`checked` has that run's own findings and evidence, worst first.

    The findings of the general questions are added to it, and `explained_by` is set on those that
    fold under one.
    """
    flagged = [finding for finding in checked.findings if finding.status == "flagged"]
    return [
        Lead(
            run_id=run_id,
            rank=rank,
            severity=finding.severity,
            check=finding.name,
            sentence=finding.message,
            advice=finding.action or "",
            onset_step=finding.onset_step,
            count=finding.count,
            explains=[other.name for other in flagged if other.explained_by == finding.name],
            examples=finding.examples,
        )
        for rank, finding in enumerate((f for f in flagged if not f.explained_by), 1)
    ]
