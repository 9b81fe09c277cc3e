"""A user's own check: a SQL file whose rows are the evidence."""

import re
from pathlib import Path

from rlgroup_frames._checks.base import Check, Evidence, Wording
from rlgroup_frames._duckdb import query
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._settings import SEVERITIES, check_name
from rlgroup_frames.schema import DECLARED


def load_sql_check(path: Path) -> Check:
    """Load a check that is named after its file. Leading comments give its message and severity."""
    try:
        sql = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RlgroupError(f"{path}: {cause}.") from None
    heading = re.match(r"(\s*--.*\n)*", sql)
    comments = [line.strip("- \t") for line in (heading[0] if heading else "").splitlines()]
    declaring = [line for line in comments if line.lower().startswith("severity:")]
    level = declaring[0].partition(":")[2].strip().lower() if declaring else "warning"
    severity = next((known for known in SEVERITIES if known == level), None)
    if severity is None:
        raise RlgroupError(f"{path}: {make_unknown_error('severity', level, SEVERITIES)}")
    words = " ".join(line for line in comments if line not in declaring).strip()
    message = words or f"{path.name} returned rows."

    def run(t: Catalog, _: float) -> Evidence:
        try:
            return Evidence(None, query(sql, t, confined=True))
        except RlgroupError as error:
            raise RlgroupError(f"{path}: {error}") from None

    name = check_name(path)
    own = Check(name, severity, "rows", run, lambda *_: Wording(message), finds=message)
    own.needs, own.action = dict.fromkeys(DECLARED, ()), f"See {path.name}."
    return own
