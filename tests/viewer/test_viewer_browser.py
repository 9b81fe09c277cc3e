"""The viewer in a real browser."""

import pytest
from logs import write
from report.test_report import browser  # noqa: F401 (a fixture)
from viewed import KEY, maths_rows, viewed_rows

import rlgroup_frames as rf

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewed")
    rf.audit(write(folder / "log.jsonl", viewed_rows()), out=folder / "o", report=False)
    with rf.read(folder / "o").view() as viewer:
        yield viewer


@pytest.fixture
def page(browser, viewer):  # noqa: F811
    """No page may log an error, open a dialog or ask another host for anything."""
    home, troubles = viewer.url.partition("?")[0], []
    with browser.new_context(base_url=home) as context:
        page = context.new_page()
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("request", lambda sent: sent.url.startswith(home) or troubles.append(sent.url))
        page.goto(viewer.url)
        assert page.url == home
        yield page
    assert troubles == []


def click(page, target):
    with page.expect_navigation():
        target.first.click()


def link(page, name):
    return page.get_by_role("link", name=name)


def count(page):
    return int(page.inner_text("#count").split()[0].replace(",", ""))


def test_links_survive_reload_and_back(page):
    click(page, link(page, "broken"))
    click(page, link(page.locator(".lead", has_text="graded as wrong"), "See the rollouts"))
    assert count(page) == 15 * 2 * 3
    listed = page.inner_text("main")
    click(page, link(page, "Siblings"))
    group = page.inner_text("main")
    assert "broken · sub · step 16" in group
    assert (page.locator(".card").count(), page.locator(".cited .right").count()) == (4, 1)
    page.reload()
    assert page.inner_text("main") == group
    page.go_back()
    assert page.inner_text("main") == listed


def test_a_point_of_a_curve_shows_its_value_and_leads_to_its_rollouts(page):
    page.goto("/?run=broken")
    stop = page.locator("figure", has_text="in sub").last.locator(".stop").nth(19)
    stop.locator("rect").hover()
    assert stop.evaluate("stop => getComputedStyle(stop).opacity") == "1"
    assert "Step 20" in stop.text_content()
    click(page, stop.locator("rect"))
    assert count(page) == 2 * 4
    chosen = [page.input_value(f"[name={name}]") for name in ("run", "source", "first", "last")]
    assert chosen == ["broken", "sub", "20", "20"]


def test_a_search_by_keyboard_counts_and_marks_every_match(page):
    page.goto("/rollouts")
    page.keyboard.type("/Verified")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.url.endswith("/rollouts?q=Verified")
    assert count(page) == sum("verified" in row["response"] for row in maths_rows())
    assert page.locator("mark.found").all_inner_texts() == ["verified"] * 25
    click(page, link(page, "Next"))
    page.reload()
    assert page.input_value("[name=q]") == "Verified" and "Page 2" in page.inner_text(".pages")


def test_a_conversation_is_whole_and_masked(page):
    page.goto("/rollouts?q=my+key")
    click(page, page.locator(".question"))
    said = page.locator(".turn pre").all_inner_texts()
    assert said[0] == ("Booking now. " * 300).strip()
    assert said[1].startswith("book ") and "14C" in said[1]
    assert said[2:] == ["Done with [secret]", "My key is [secret]."]
    assert KEY not in page.content()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_markup_stays_text_on_every_page_and_fits_a_phone(page, scheme):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme=scheme)

    def check():
        assert page.locator("main script, img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    for address in ("/", "/?run=agent", "/behaviors", "/factors", "/tools", "/rollouts?q=<img"):
        page.goto(address)
        check()
    for name in ("Siblings", "Open this rollout", "All groups"):
        click(page, link(page, name))
        check()
        assert "<script>console.error('ran')</script>" in page.inner_text("main")
        assert "{{7*7}}" in page.inner_text("main")
