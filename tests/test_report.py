"""The report in a real browser, and log text that tries to be markup."""

import os
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from logs import RUNS, changed, rlgroup, table, write

import rlgroup_frames as rf
from rlgroup_frames._report.svg import Axis, smoothed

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
    """Two runs of 40 steps. From step 21 the grader pays for no `sub` answer of `broken`."""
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


def listed(page):
    """The run, source and step of each example in sight, as its prompt tells them."""
    texts = page.locator(".example:visible > summary").all_inner_texts()
    return [re.search(r"Question (\w+)-(\w+)-(\d+)", text).groups() for text in texts]


def test_a_finding_leads_to_marked_siblings_by_keyboard(visit, fooled):
    page = visit(fooled)
    assert "0.08 → 1.00" in page.inner_text("#story")
    assert {"Reward and right answers", "Behaviors", "entropy"} <= set(
        page.locator(".timeline figcaption b").all_inner_texts()
    )
    page.fill("#search", "words that no example has")
    page.locator("#lead-1 a").first.press("Enter")
    example = page.locator(".example[open]:visible")
    assert example.locator(".card").count() == 8
    assert "simple" in example.locator(".card.marked mark.phrase").first.inner_text()
    assert page.evaluate("document.activeElement.parentElement.open")
    assert "no random sample" in unfolded(page)


def test_filters_and_search(visit, staged):
    page = visit(staged)
    assert {row[:2] for row in listed(page)} == {("broken", "add"), ("broken", "sub")}
    assert page.locator(".timeline:visible .change b").all_inner_texts() == ["21"]
    page.select_option("#run", label="fine")
    page.select_option("#source", label="sub")
    page.fill("#from", "10")
    page.fill("#to", "20")
    rows, timeline = listed(page), page.locator(".timeline:visible")
    assert {row[:2] for row in rows} == {("fine", "sub")}
    assert all(10 <= int(step) <= 20 for *_, step in rows)
    assert timeline.locator("summary").text_content() == "fine, sub"
    assert timeline.locator(".x").first.inner_text().split() == ["10", "12", "14", "16", "18", "20"]
    page.fill("#search", f"QUESTION fine-sub-{rows[0][2]}-")
    assert listed(page) == rows[:1]
    page.fill("#search", f"fine-sub-{rows[0][2]}- question")
    assert listed(page) == rows[:1]
    page.click("#reset")
    assert {source for _, source, _ in listed(page)} == {"add", "sub"}


def test_examples_can_be_narrowed_to_one_split(visit, staged):
    rows = [row for row in staged_rows() if row["run_id"] == "fine" and row["step"] <= 6]
    held_out = [
        row | {"split": "validation", "prompt": row["prompt"].replace("fine", "held")}
        for row in rows
        if row["step"] % 3 == 0
    ]
    rf.audit(write(Path("log.jsonl"), rows + held_out), out="o")
    page = visit("o")
    page.select_option("#split", label="validation")
    assert {(name, step) for name, _, step in listed(page)} == {("held", "3"), ("held", "6")}
    page.locator(".timeline:visible .plot").first.click(position={"x": 5, "y": 30})
    assert re.search(r"Question held-\w+-3-", page.locator(".example[open]").inner_text())
    page.select_option("#split", label="training")
    assert {name for name, *_ in listed(page)} == {"fine"}
    page.click("#reset")
    assert {name for name, *_ in listed(page)} == {"fine", "held"}
    assert not visit(staged).is_visible("#split")


def test_a_point_on_a_curve_leads_to_siblings(visit, staged):
    page = visit(staged, color_scheme="dark")
    page.select_option("#source", label="sub")
    plot = page.locator(".timeline:visible .plot").first
    plot.click(position={"x": plot.bounding_box()["width"] * 20 / 39, "y": 30})
    example = page.locator(".example[open]")
    assert "Question broken-sub-21-" in example.inner_text()
    assert sorted(example.locator("mark.answer").all_inner_texts()) == ["7", "7", "7", "8"]


def test_the_report_reads_without_scripts(visit, staged):
    page = visit(staged, java_script_enabled=False)
    assert not page.is_visible("#filters")
    assert page.locator(".timeline > summary:visible").count() == 6
    assert {run for run, *_ in listed(page)} == {"broken", "fine"}
    page.locator(".stop").first.press("Enter")
    assert page.locator(".card:visible").count() == 4


def test_markup_in_the_log_is_shown_literally(visit, hostile):
    rf.audit(hostile, out="o", patterns={MARKUP: "<script>"})
    page = visit("o")
    assert MARKUP.replace("\x1b", "\\x1b") in unfolded(page)
    assert page.inner_text("h1") == "Audit of <b>run"
    assert page.locator("mark.phrase", has_text="<script>").count() == 4
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)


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


def test_a_chart_spells_out_what_svg_cannot_hold():
    rows = [r | {"run_id": f"\x1b[{r['run_id']}\uffff"} for r in staged_rows() if r["step"] < 3]
    (rows,) = rf.read(write(Path("a.jsonl"), rows)).chart().to_dict()["datasets"].values()
    assert {row["series"] for row in rows} == {"\\x1b[broken\\uffff", "\\x1b[fine\\uffff"}


def test_ticks_are_round_and_trends_keep_their_jumps():
    assert [text for _, text in Axis(1, 120, "steps").ticks()] == [*map(str, range(20, 121, 20))]
    jump = [(step, float(step >= 60)) for step in range(120)]
    assert smoothed(jump, []) == jump
    noise = smoothed([(step, step % 2) for step in range(120)], [])
    assert all(0.4 < value < 0.6 for _, value in noise)


def test_an_agent_run_gets_its_tools():
    call = {"id": "c", "function": {"name": "grep_files", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "found"},
        {"role": "assistant", "content": "Done."},
    ]
    rows = [{"step": 1, "group_id": "g", "messages": messages, "reward": n % 2} for n in range(4)]
    rf.audit(write(Path("a.jsonl"), rows), out="o")
    assert '<td>grep_files</td><td class="number">4</td>' in Path("o/report.html").read_text()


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


def test_the_report_stays_small_whatever_the_text():
    huge = '"' * 20_000
    rows = [
        r | {"prompt": huge + str(n), "response": huge, "status": "error"}
        for n, r in enumerate(table(3, 8) * 2)
    ]
    rf.audit(write(Path("a.jsonl"), changed(rows, range(0, 192, 7), reward=None)), out="o")
    assert 100_000 < Path("o/report.html").stat().st_size < 5_000_000


def test_no_report_removes_a_stale_one():
    log = write(Path("a.jsonl"), table())
    rlgroup("audit", log, "--out", "o")
    assert Path("o/report.html").exists()
    rlgroup("audit", log, "--out", "o", "--no-report")
    assert not Path("o/report.html").exists()


def test_the_timeline_has_no_flat_trait_and_no_touching_dots(staged):
    page = (staged / "report.html").read_text()
    assert ("in characters" in page, "has a final answer" in page) == (True, False)
    for line in page.split('<details class="timeline"')[1:]:
        places = [float(x) for x in re.findall(r'class="stop"[^>]*left:([\d.]+)%', line)]
        assert min(b - a for a, b in pairwise(places)) >= 2.5


def test_an_example_is_headed_by_its_question_without_the_template():
    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat is 2 + 2?<|im_end|>"
    rf.audit(write(Path("log.jsonl"), table(groups=1, prompt=prompt)), out="store")
    (heading,) = re.findall(
        r"(?s)<summary><b>Step.*?</summary>", Path("store/report.html").read_text()
    )
    assert ("· What is 2 + 2?" in heading, "brief" in heading) == (True, False)
