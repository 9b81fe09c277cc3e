"""The manual's examples run, and its generated parts are current."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest
from logs import ROOT, RUNS, SAMPLES, first_is_quick, python, rlgroup

import rlgroup_frames as rf
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._settings import Settings
from rlgroup_frames._transforms.presets import RULES
from tools.generate import generate_files

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = {name: path.read_text("utf-8") for name, path in PAGES.items()}


def blocks(language, *pages):
    text = "\n".join(TEXT[page] for page in pages or TEXT)
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


@pytest.fixture(scope="module")
def demo_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("demo") / "store"
    rf.audit(RUNS / "trl-fooled", out=store, report=False)
    return store


@pytest.fixture
def demo(demo_store):
    """A fresh clone after `make demo`."""
    for folder in ("notebooks", "docs", "sql"):
        Path(folder).symlink_to(ROOT / folder)
    shutil.copytree(demo_store, "demo-audit")


def is_shown(shown, printed):
    """`[…]` stands for any text, and lines may be wrapped or aligned in another way."""
    pieces = [re.escape(" ".join(piece.split())) for piece in shown.split("[…]")]
    return bool(re.fullmatch(".*".join(pieces), " ".join(printed.split())))


def test_generated_files_are_current():
    stale = [
        path.name for path, text in generate_files().items() if path.read_text("utf-8") != text
    ]
    assert stale == [], "run `make docs`"


def test_the_hand_written_manual_stays_short():
    written = re.sub(r"(?s)<!-- generated: .*?<!-- end -->", "", "\n".join(TEXT.values()))
    assert len(written.split()) < 18_000


@pytest.mark.parametrize("page", first_is_quick(page for page in TEXT if blocks("console", page)))
def test_commands_run_and_print_what_is_shown(demo, page):
    session = "".join(blocks("console", page))
    commands = re.findall(r"(?m)^\$ rlgroup (.*)\n((?:(?!\$ ).*\n)*)", session)
    assert commands
    for command, shown in commands:
        result = rlgroup(*shlex.split(command))
        assert result.status == 0, (command, result.err)
        assert not shown or is_shown(shown, result.out), result.out


def test_the_readme_leads_with_the_demo():
    command = blocks("console", "README.md")[0].splitlines()[0].removeprefix("$ ")
    assert f"$(BIN)/{command}\n" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", first_is_quick(page for page in TEXT if blocks("python", page)))
def test_python_examples_run(demo, page):
    result = python("-W", "error", "-c", "\n".join(blocks("python", page)))
    assert (result.returncode, result.stderr) == (0, "")


def test_sql_examples_return_rows():
    rf.audit(RUNS / "trl-shaped", out="shaped", report=False)
    run = rf.read("shaped")
    queries = [query for block in blocks("sql") for query in block.split(";\n") if query.strip()]
    assert len(queries) > 5
    assert [query for query in queries if run.sql(query).is_empty()] == []


def test_the_settings_example_applies(demo):
    (example,) = blocks("toml")
    Path("rlgroup.toml").write_text(example)
    assert rf.audit("demo-audit", config="rlgroup.toml").failed
    assert tomllib.loads(example).keys() <= set(Settings.__struct_fields__)


@pytest.mark.long
@pytest.mark.parametrize("language", ["text", "yaml", "bash"])
def test_scheduled_jobs_report_a_fault_once(language):
    (example,) = blocks(language, "scheduling.md")
    command = re.search(r"(cd /data && )?/opt/rlgroup/bin/rlgroup .*", example)[0]
    command = command.replace("/opt/rlgroup/bin/", f"{sys.executable} -m ").replace(
        "-m rlgroup", "-m rlgroup_frames"
    )
    shutil.copytree(SAMPLES / "verl/legacy_nan", "logs")
    nights = [
        subprocess.run(command.replace("/data", os.getcwd()), shell=True, capture_output=True)
        for _ in "12"
    ]
    alarms = [
        bool(night.stdout if language == "text" else night.returncode == 1) for night in nights
    ]
    assert alarms == [True, False]
    assert Path("audit/report.html").exists()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("formats.md", FORMATS),
        ("estimators.md", RULES),
        ("settings.md", Settings.__struct_fields__),
        ("api.md", set(rf.__all__) - {"__version__"}),
    ],
    ids=["formats", "rules", "settings", "api"],
)
def test_everything_is_documented(page, names):
    assert [name for name in names if not re.search(rf"[`.]{name}\b", TEXT[page])] == []


def test_links_lead_somewhere():
    for name, text in TEXT.items():
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            path = PAGES[name].parent / target if target else PAGES[name]
            assert path.exists(), (name, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, (name, anchor)


@pytest.mark.long
@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebooks_run(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=path.parent, timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert len(outputs) >= 5
    assert [output for output in outputs if output.output_type != "execute_result"] == []
