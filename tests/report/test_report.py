"""The report in a real browser, and log text that tries to be markup."""

import os
import re
import shutil
from pathlib import Path

import pytest
from logs import RUNS, changed, rlgroup, table, write

import rlgroup_frames as rf
from rlgroup_frames._report.line_chart import Axis, smooth
from rlgroup_frames._report.marking import mark_text

MARKUP = '<script>console.error("ran")</script><img src=x onerror=alert(1)> [bold]\x1b[2J{{7*7}}'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
FLAGS += ["--disable-component-update", "--no-first-run"]


@pytest.fixture
def hostile():
    rows = changed(table(2), range(4), reward=0.0, prompt=MARKUP, response=MARKUP, group_id=MARKUP)
    return write(Path("<b>run/a.jsonl"), [row | {"split": "train"} for row in rows])


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("RLGROUP_CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.skip("chromium is not on the PATH, and RLGROUP_CHROMIUM does not name it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


def staged_rows():
    """Two runs of 40 steps. From step 21 the grader rejects every `sub` answer of `broken`."""
    return [
        {
            "run_id": run,
            "step": step,
            "data_source": source,
            "group_id": f"{source}{group}",
            "prompt": f"Question {run}-{source}-{step}-{group}?",
            "response": f"Try {n}. The answer is \\boxed{{{7 if n else 8}}}",
            "reference": "7",
            "reward": float(n > 0 and not (run == "broken" and source == "sub" and step > 20)),
        }
        for run in ("broken", "fine")
        for step in range(1, 41)
        for source in ("add", "sub")
        for group in range(4)
        for n in range(4)
    ]


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    rf.audit(write(folder / "log.jsonl", staged_rows()), out=folder / "o")
    return folder / "o"


@pytest.fixture(scope="module")
def fooled(tmp_path_factory):
    out = tmp_path_factory.mktemp("fooled") / "o"
    rf.audit(RUNS / "trl-fooled", out=out)
    return out


@pytest.fixture
def visit(browser):
    """Open a store's report at phone width. Any request or console message fails the test."""
    pages, trouble = [], []

    def opened(store, **options):
        page = browser.new_page(viewport={"width": 375, "height": 700}, **options)
        page.on("request", lambda r: r.url.endswith("report.html") or trouble.append(r.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.goto((Path(store) / "report.html").absolute().as_uri())
        pages.append(page)
        return page

    yield opened
    for page in pages:
        page.close()
    assert trouble == []


def unfolded(page):
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    return page.inner_text("body")


def read_section(store, run):
    page = (Path(store) / "report.html").read_text()
    return re.search(f'(?s)<section id="run-{run}-.*?</section>', page)[0]


@pytest.mark.long
def test_a_verdict_leads_to_marked_siblings_by_keyboard(visit, fooled):
    page = visit(fooled)
    assert "0.08 → 1.00" in page.inner_text("section .facts")
    assert {"Reward and right answers", "Behaviors", "entropy"} <= set(
        page.locator("figcaption b").all_inner_texts()
    )
    page.locator("#verdict a").first.press("Enter")
    page.reload()
    example = page.locator(".lead:target .example[open]")
    assert example.locator(".card").count() == 8
    assert "simple" in example.locator(".card.cited mark.phrase").first.inner_text()
    assert "rlgroup view" in unfolded(page)


@pytest.mark.long
def test_a_curve_gives_its_values_on_hover_and_focus(visit, staged):
    page = visit(staged, color_scheme="dark")
    chart = page.locator("section[id^=run-broken] figure").first

    def read_values():
        script = "all => all.filter(s => getComputedStyle(s).opacity == 1).map(s => s.textContent)"
        return [text.strip() for text in chart.locator(".stop").evaluate_all(script)]

    assert read_values() == []
    chart.locator(".stop").first.focus()
    assert read_values() == ["Step 10.75 reward0.75 right answers"]
    chart.locator(".stop rect").nth(29).hover()
    assert read_values() == ["Step 300.375 reward0.75 right answers"]
    assert chart.locator(".change text").all_text_contents() == ["21"]


@pytest.mark.long
def test_markup_in_the_log_is_shown_literally(visit, hostile):
    rf.audit(hostile, out="o", patterns={MARKUP: "<script>"})
    page = visit("o")
    assert MARKUP.replace("\x1b", "\\x1b") in unfolded(page)
    assert page.inner_text("h1") == "Audit of <b>run"
    example = page.locator(".example", has_text="onerror").first
    assert example.locator("mark.phrase", has_text="<script>").count() == 4
    assert page.locator("script, img, [style]").count() == 0


def test_each_run_has_its_own_leads_and_examples_from_their_slice(staged):
    broken, fine = read_section(staged, "broken"), read_section(staged, "fine")
    assert "right-answer-rejected" not in fine
    assert set(re.findall(r"Question (\w+)-", fine)) == {"fine"}
    (lead,) = re.findall(r'(?s)id="right-answer-rejected-.*?</article>', broken)
    shown = re.findall(r"Question (\w+)-(\w+)-(\d+)", lead)
    assert {(run, source, int(step) > 20) for run, source, step in shown} == {
        ("broken", "sub", True)
    }


@pytest.mark.long
def test_a_change_in_one_source_is_shown_by_a_group_of_that_source():
    rows = [row | {"reference": None} for row in staged_rows() if row["run_id"] == "broken"]
    rf.audit(write(Path("log.jsonl"), rows), out="o", select=["sudden-change"])
    shown = re.findall(r"Question broken-(\w+-\d+)", read_section("o", "broken"))
    assert shown == ["sub-21"]


@pytest.mark.long
def test_anchors_do_not_depend_on_the_other_runs():
    def list_anchors(runs):
        rows = [r | {"run_id": run} for run in runs for r in changed(table(2), [0], reward=None)]
        rf.audit(write(Path(f"{len(runs)}.jsonl"), rows), out=f"o{len(runs)}")
        return re.findall(r' id="([^"]+)"', read_section(f"o{len(runs)}", "b"))

    alone = list_anchors(["b"])
    assert len(set(alone)) == len(alone) > 1
    assert list_anchors(["a", "b"]) == alone


def test_marks_overlap_and_a_cut_is_stated():
    assert mark_text("it is 7, not 17", ["is 7,"], "7") == (
        'it <mark class="phrase">is </mark><mark class="answer phrase">7</mark>'
        '<mark class="phrase">,</mark> not 17'
    )
    assert mark_text("Ab", words=["aB"]) == '<mark class="found">Ab</mark>'
    assert mark_text(r"rm \"a\"", ['rm "a"']).startswith('<mark class="phrase">rm')
    assert mark_text("abcdefgh", most_chars=4) == "ab\n[… 4 characters left out …]\ngh"


@pytest.mark.long
def test_charts_split_by_source_and_mark_the_changes(staged):
    run = rf.read(staged)
    chart = run.chart("reward", by_source=True).to_dict()
    (rows,) = chart["datasets"].values()
    last = {row["series"]: row["reward"] for row in rows if row["step"] == 40}
    assert last == {"broken add": 0.75, "broken sub": 0, "fine add": 0.75, "fine sub": 0.75}
    assert chart["layer"][-1]["encoding"]["x"]["datum"] == 21
    (rows,) = run.chart("lengths", by_source=True).to_dict()["datasets"].values()
    assert {row["outcome"] for row in rows} == {"add right", "add wrong", "sub right", "sub wrong"}
    with pytest.raises(rf.RlgroupError, match="Only these charts split"):
        run.chart("signal", by_source=True)


@pytest.mark.long
def test_a_chart_spells_out_what_svg_cannot_hold():
    rows = [r | {"run_id": f"\x1b[{r['run_id']}\uffff"} for r in staged_rows() if r["step"] < 3]
    (rows,) = rf.read(write(Path("a.jsonl"), rows)).chart().to_dict()["datasets"].values()
    assert {row["series"] for row in rows} == {"\\x1b[broken\\uffff", "\\x1b[fine\\uffff"}


def test_ticks_are_round_and_trends_keep_their_jumps():
    assert [text for _, text in Axis(1, 120, "steps").list_ticks()] == [
        *map(str, range(20, 121, 20))
    ]
    jump = [(step, float(step >= 60)) for step in range(120)]
    assert smooth(jump, []) == jump
    noise = smooth([(step, step % 2) for step in range(120)], [])
    assert all(0.4 < value < 0.6 for _, value in noise)


def test_a_conversation_is_shown_whole():
    call = {"id": "c", "function": {"name": "grep_files", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "found " * 900 + "it"},
        {"role": "assistant", "content": "Bye."},
    ]
    rows = [{"step": 1, "group_id": "g", "messages": messages, "reward": 1} for _ in range(4)]
    rf.audit(write(Path("a.jsonl"), changed(rows, [0], reward=None)), out="o")
    turns = re.findall(
        r'(?s)class="turn (\w+)".*?<pre>(.*?)</pre>', Path("o/report.html").read_text()
    )
    assert turns[:3] == [
        ("call", "grep_files {}"),
        ("result", "found " * 900 + "it"),
        ("assistant", "Bye."),
    ]


def test_notebook_views_escape_the_log(hostile):
    run = rf.read(hostile)
    for view in (
        run,
        rf.audit(run),
        run.show(MARKUP),
        rf.compare(run, run.rollouts.with_columns(reward=1.0)),
    ):
        assert "&lt;" in view._repr_html_()
        assert "<script" not in view._repr_html_()
        assert "<b>run" not in view._repr_html_()


def test_the_terminal_spells_out_control_characters(hostile):
    for command in (
        ["audit", hostile, "--verbose"],
        ["show", hostile, MARKUP],
        ["sql", hostile, "select prompt from rollouts"],
    ):
        out = rlgroup(*command).out
        assert "[bold]" in out or "<script>" in out
        assert "\x1b" not in out


@pytest.mark.long
def test_the_report_stays_small_whatever_the_text():
    huge = '"' * 21_000
    rows = [
        r | {"run_id": f"r{n // 64}", "prompt": huge + str(n), "response": huge, "status": "error"}
        for n, r in enumerate(table(3, 8) * 2)
    ]
    rf.audit(write(Path("a.jsonl"), changed(rows, range(0, 192, 7), reward=None)), out="o")
    assert 4_000_000 < Path("o/report.html").stat().st_size < 5_000_000
    page = Path("o/report.html").read_text()
    assert ("1,000 characters left out" in page, "Its text is left out" in page) == (True, True)


@pytest.mark.long
def test_no_report_removes_a_stale_one():
    log = write(Path("a.jsonl"), table())
    rlgroup("audit", log, "--out", "o")
    assert Path("o/report.html").exists()
    rlgroup("audit", log, "--out", "o", "--no-report")
    assert not Path("o/report.html").exists()


def test_the_curves_name_their_unit_and_omit_constant_behaviors(staged):
    page = (staged / "report.html").read_text()
    assert ("in characters" in page, "has a final answer" in page) == (True, False)
