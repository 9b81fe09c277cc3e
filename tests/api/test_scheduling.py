"""Settings, a user's own checks, and output for schedulers."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from logs import changed, finding, first_is_quick, python, rlgroup, table, write

import rlgroup_frames as rf

NAN = float("nan")


@pytest.fixture
def log():
    """One missing reward (a warning), and one flat group in eight (info)."""
    rows = changed(changed(table(2), [1], reward=None), range(20, 24), reward=1.0)
    return write(Path("logs/a.jsonl"), rows)


def audited(*arguments):
    result = rlgroup("audit", "logs", "--json", "--no-report", *arguments)
    assert result.status in (0, 1), result.err
    document = json.loads(result.out)
    return result.status, {check["name"]: check for check in document["checks"]}, document


@pytest.mark.parametrize(
    "case", first_is_quick([("warning", 1), ("error", 0), ("info", 1), ("never", 0)])
)
def test_the_exit_status_follows_fail_on(log, case):
    level, status = case
    assert audited("--fail-on", level)[0] == status


@pytest.mark.parametrize(
    "case",
    first_is_quick([("rlgroup.toml", ""), ("pyproject.toml", "[tool.rlgroup]\n")]),
)
def test_settings_apply_and_are_recorded(log, case):
    name, prefix = case
    Path(name).write_text(
        f'{prefix}ignore = ["dead-reward"]\nreward-range = [0, 2]\ncolumns.task_id = "group_id"\n'
        'severity.missing-reward = "error"\nthresholds.flat-groups = 0.1\nfail_on = "never"\n'
    )
    status, checks, document = audited("--fail-on", "error")
    assert (status, checks["missing-reward"]["severity"]) == (1, "error")
    assert checks["flat-groups"]["severity"] == "warning"
    assert checks["constant-reward-group"]["count"] == 1
    assert "dead-reward" not in checks
    assert document["settings"]["reward_range"] == [0, 2]
    assert document["settings"]["columns"] == {"task_id": "group_id"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ignor = []", "rlgroup.toml: Unknown setting 'ignor'. Did you mean 'ignore'?"),
        ('select = ["flat-group"]', "Did you mean 'flat-groups'?"),
        ('severity.flat-groups = "fatal"', "Invalid enum value 'fatal'"),
        ("thresholds.missing-reward = 1", "has no threshold"),
        ("reward_range = [1, 0]", "low to high"),
        ('columns.rewrd = "x"', "Did you mean 'reward'?"),
        ("select = [", "rlgroup.toml"),
    ],
)
def test_a_wrong_setting_is_an_error(log, text, message):
    Path("rlgroup.toml").write_text(text)
    result = rlgroup("audit", "logs", "--out", "o")
    assert (result.status, Path("o").exists()) == (2, False)
    assert message in result.err


@pytest.mark.long
def test_a_sql_file_is_a_check(log):
    Path("perfect_steps.sql").write_text(
        "-- Too good.\n-- severity: error\nfrom groups where reward_mean = 1;\n"
    )
    Path("quiet.sql").write_text("select 1 where false")
    Path("odd.sql").write_text("select 'x' as step, [1] as ids")
    Path("rlgroup.toml").write_text('sql_checks = ["perfect_steps.sql", "quiet.sql", "odd.sql"]')
    named = ["--config", "rlgroup.toml"]
    status, checks, _ = audited("--out", "o", *named)
    own = checks["perfect-steps"]
    assert (status, own["count"], own["first_step"], own["message"]) == (1, 1, 2, "Too good.")
    assert (checks["quiet"]["status"], checks["odd"]["count"]) == ("passed", 1)
    assert json.loads(rlgroup("sql", "o", own["query"], "--json").out)[0]["group_id"] == "g1"
    assert "perfect-steps" in rlgroup("audit", "logs", "--out", "o", *named).out
    Path("quiet.sql").write_text("from nowhere")
    assert "quiet.sql" in rlgroup("audit", "logs", *named).err


def test_only_new_findings_fail(log):
    def nightly():
        status, checks, _ = audited("--out", "o", "--only-new")
        return status, checks["non-finite-reward"]["new"]

    write(log, changed(table(3)[32:], [0], reward=NAN), "a")
    assert [nightly(), nightly()] == [(1, 1), (0, 0)]
    write(log, table(4)[48:], "a")
    assert nightly() == (0, 0)
    write(log, changed(table(5)[64:], [0], reward=NAN), "a")
    assert [nightly(), nightly()] == [(1, 1), (0, 0)]


@pytest.mark.long
def test_every_findings_query_returns_its_evidence(log):
    audit = rf.audit("logs", out="o", report=False)
    flagged = audit.findings.filter(status="flagged")
    assert len(flagged) == 2
    for name, query in flagged.select("name", "query").iter_rows():
        assert rf.read("o").sql(query).equals(audit.evidence(name))
    assert finding(audit, "flat-groups")["first_step"] == 2
    run = rf.read("logs")
    assert len(run.sql(finding(rf.audit(run), "flat-groups")["query"])) == 1


def test_junit(log):
    _, checks, _ = audited("--junit", "out/junit.xml", "--fail-on", "warning")
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [case.get("name") for case in suite.findall("testcase[failure]")] == ["missing-reward"]
    assert int(suite.get("skipped")) == sum(c["status"] == "skipped" for c in checks.values()) > 0
    assert "a.jsonl:2" in suite.find("testcase/failure").text


@pytest.mark.long
def test_nothing_but_plain_results_off_a_terminal(log):
    result = python("-m", "rlgroup_frames", "audit", "logs", env={"FORCE_COLOR": "1"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "missing-reward" in result.stdout
    assert "\x1b" not in result.stdout


@pytest.mark.long
def test_moving_the_logs_makes_no_finding_new(log):
    write(log, ["noise\n"], "a")
    options = ["--out", "o", "--only-new", "--fail-on", "info", "--no-report"]
    assert rlgroup("audit", "logs", *options).status == 1
    assert rlgroup("audit", Path("logs").rename("moved"), *options).status == 0
    assert json.loads(rlgroup("sql", "o", "from evidence_non_finite_reward", "--json").out) == []


@pytest.mark.long
def test_a_sql_check_that_names_only_the_run_still_has_new_rows():
    Path("own.sql").write_text("select run_id, prompt from rollouts")
    Path("rlgroup.toml").write_text('sql_checks = ["own.sql"]')
    new = []
    for prompts in ("a", "b", ""):
        write(Path("logs/a.jsonl"), [{"prompt": prompt, "reward": 1} for prompt in prompts], "a")
        new.append(audited("--out", "o", "--only-new", "--config", "rlgroup.toml")[1]["own"]["new"])
    assert new == [1, 1, 0]


@pytest.mark.parametrize(("ending", "fails"), [("", False), ("\n", True)])
def test_a_line_that_is_still_being_written_is_not_new(ending, fails):
    path = write(Path("live.jsonl"), table())
    with path.open("a") as file:
        file.write('{"step": 2, "rew' + ending)
    audit = rf.audit(path, out="store", only_new=True, fail_on="warning")
    assert (finding(audit, "unreadable-lines")["count"], audit.failed) == (1, fails)
