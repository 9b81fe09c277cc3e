"""The viewer's answers to requests. `test_viewer_browser.py` reads its pages in a browser."""

import html
import io
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import httpx
import polars as pl
import pytest
from logs import ROOT, write
from viewed import KEY, MARKUP, Pages, agent_rows, maths_rows, viewed_rows

import rlgroup_frames as rf
from rlgroup_frames._secrets import define_mask_macro, mask_secrets
from rlgroup_frames._viewer.site import Site


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewed")
    rf.audit(write(folder / "log.jsonl", viewed_rows()), out=folder / "o", report=False)
    return folder / "o"


@pytest.fixture(scope="module")
def run(store):
    return rf.read(store)


@pytest.fixture(scope="module")
def pages(run):
    with run.view() as viewer:
        yield Pages(viewer)


def test_every_page_needs_the_token_or_its_cookie(pages):
    stranger = pages.app.test_client()
    for address in ("/", "/rollouts", "/rollouts.parquet", "/tools", "/?token=é", "/nothing"):
        refusal = stranger.get(address)
        assert refusal.status_code == 403
        assert "broken" not in refusal.text and "Set-Cookie" not in refusal.headers
    welcome = stranger.get(pages.entrance)
    assert welcome.status_code == 200
    assert "HttpOnly" in welcome.headers["Set-Cookie"]
    assert "default-src 'none'" in welcome.headers["Content-Security-Policy"]
    assert "unsafe" not in welcome.headers["Content-Security-Policy"]
    assert stranger.get("/rollouts").status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("127.0.0.1", 200), ("a.example", 403), ("localhost.a.example", 403)],
)
def test_other_host_names_are_refused(pages, host, status):
    assert pages.app.test_client().get(pages.entrance, headers={"Host": host}).status_code == status


def test_nothing_is_written(pages, store):
    def list_files():
        return {path: path.stat().st_mtime_ns for path in store.rglob("*")}

    before = list_files()
    for method in ("POST", "PUT", "DELETE"):
        assert pages.client.open("/rollouts", method=method).status_code == 405
    for address in ("/", "/?run=broken", "/rollouts?q=try", "/behaviors", "/factors", "/tools"):
        pages.read(address)
    assert list_files() == before


def read_sql(page):
    return html.unescape(re.search(r'<pre id="sql"[^>]*>(.*?)</pre>', page, re.DOTALL)[1])


def in_maths(test):
    return sum(map(test, maths_rows()))


# Each is a filter, and the number of rollouts that it matches.
MAIN_FILTERS = [
    ({"q": "VERIFIED"}, in_maths(lambda row: "verified" in row["response"])),
    ({"q": "sold out", "role": "tool"}, 2),
    ({"q": MARKUP}, 4),
    ({"run": "broken", "low": 0, "high": 0, "answer": "right"}, 15 * 2 * 3),
    ({"calls": "errors"}, 2),
    ({"lead": "right-answer-rejected", "run": "broken"}, 15 * 2 * 3),
    ({"q": f"is {KEY[:2]}"}, 0),
]
MORE_FILTERS = [
    ({}, len(viewed_rows())),
    ({"q": "verified", "role": "prompt"}, 0),
    ({"q": "reward"}, 0),
    ({"q": "assistant"}, 0),
    ({"q": "boxed{8}", "run": "fine"}, 30 * 2 * 2),
    ({"q": "sold out"}, 2),
    ({"q": "sold out", "role": "policy"}, 0),
    ({"q": "Booking", "role": "policy"}, 4),
    ({"q": "booking", "role": "user"}, 0),
    ({"q": "too terse", "role": "fields"}, 1),
    ({"q": "' or 1=1 --\n$v0"}, 0),
    ({"run": "broken", "source": "sub", "first": 16, "last": 17}, 2 * 2 * 4),
    (
        {"run": "broken", "high": 0},
        in_maths(lambda r: r["run_id"] == "broken" and not r["reward"]),
    ),
    ({"answer": "wrong"}, in_maths(lambda row: "{8}" in row["response"])),
    ({"answer": "unknown"}, len(agent_rows())),
    ({"tool": "book"}, 4),
    ({"field": "info.worker >= 2"}, in_maths(lambda row: row["info"]["worker"] >= 2)),
    ({"field": "reference = 7"}, len(maths_rows())),
    ({"field": "advantage < 0", "run": "fine"}, 30 * 2 * 2),
    ({"has": "info.worker"}, len(maths_rows())),
    ({"behavior": "self-praise"}, 1),
    # What is masked cannot be found, so no count reveals a secret.
    ({"q": "My key is"}, 1),
    ({"q": "is [secret]."}, 1),
    ({"q": "SECRET", "role": "tool"}, 1),
    ({"q": "[secret]", "role": "fields"}, 4),
    ({"q": KEY[:12]}, 0),
    ({"q": KEY[-6:], "role": "tool"}, 0),
    ({"q": "hunter", "role": "fields"}, 0),
    ({"field": "password = hunter22x"}, 0),
]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [*MAIN_FILTERS, *(pytest.param(*case, marks=pytest.mark.long) for case in MORE_FILTERS)],
    ids=lambda value: ascii(value)[:50],
)
def test_counts_are_true_and_the_sql_agrees(pages, run, wanted, expected):
    page = pages.read(f"/rollouts?{urlencode(wanted)}")
    assert pages.count(page) == expected
    assert ("No rollout matches" in page) == (expected == 0)
    sql = read_sql(page)
    assert sql.replace("\n", "").isprintable()
    if KEY[:12] not in wanted.values():  # a page masks that even in the user's own query
        assert len(run.sql(sql)) == expected


def test_no_page_or_export_shows_a_secret(pages):
    found = pages.read("/rollouts?q=key+is")
    assert '<mark class="found">key is</mark> [secret]' in found
    rollout = pages.follow(found, "/rollout/")
    shown = [found, rollout, pages.follow(found, "/group/"), pages.follow(rollout, "/prompt")]
    with pages.client.get("/rollouts.parquet?run=agent") as response:
        exported = pl.read_parquet(io.BytesIO(response.data))
    assert len(exported) == len(agent_rows())
    for text in [*shown, pages.read("/tools"), str(exported.rows())]:
        assert KEY[8:] not in text and "hunter22x" not in text


def test_sql_masks_as_python_does():
    import duckdb

    texts = [
        f"a {KEY} b",
        '{"password": "hunter22x"}',
        "postgres://ann:" + "pw12345@db",
        "task-1 é",
    ]
    texts += ["Authorization: Bearer " + "abc123" * 4, "export HF_TOKEN=" + "x1y2z3w4v5", ""]
    with duckdb.connect() as connection:
        connection.execute(define_mask_macro())
        masked = connection.execute("select _masked(unnest) from unnest($1)", [texts]).fetchall()
    assert [text for (text,) in masked] == list(map(mask_secrets, texts))


def test_a_lead_links_to_its_own_run_source_and_steps(pages):
    assert "graded as wrong" not in pages.read("/?run=fine")
    verdict = pages.read("/?run=broken")
    listed = pages.follow(verdict, r'/rollouts\?run=broken&amp;[^"]*lead=right-answer-rejected')
    assert pages.count(listed) == 15 * 2 * 3
    assert set(re.findall(r"(\w+) · (\w+) · step", listed)) == {("broken", "sub")}
    siblings = pages.follow(verdict[verdict.index("graded as wrong") :], "/group/")
    assert "Question sub-" in siblings and ">step 16<" in siblings


def test_a_sampled_lead_gives_no_shares(pages, monkeypatch):
    address = "/rollouts?run=broken&lead=right-answer-rejected"
    assert re.search("<b>Share</b>", page := pages.read(address)) and "% of 480" in page
    # Only a run of many thousand rollouts is sampled, so half of the evidence is left out here.
    search = Site.search
    monkeypatch.setattr(Site, "search", lambda *given: search(*given).gather_every(2))
    page = pages.read(address)
    assert "a sample of about 90 affected rollouts" in page
    assert "<b>Share</b>" not in page and "% of 480" not in page and "<b>Reward</b>" in page


def test_a_point_opens_its_own_rollouts_or_says_that_it_does_not(pages):
    verdict = pages.read("/?run=broken")
    right = re.search(r'href="([^"]*)"[^>]*"Step 3: [^"]*right answers', verdict)[1]
    assert pages.count(pages.read(html.unescape(right))) == 2 * 2 * 3
    flat = pages.follow(verdict[verdict.index("<b>Flat groups") :], "/rollouts")
    assert pages.count(flat) == 2 * 2 * 4 and "All rollouts of these steps" in flat


@pytest.mark.long
def test_a_field_that_rollouts_lack_is_named(pages):
    assert "None of the 968 rollouts searched has" in pages.read("/rollouts?field=nope=1")
    assert "Only 960 of the 968" in pages.read("/rollouts?field=info.worker=1")
    assert "a value for" not in pages.read("/rollouts?field=info.worker=9&run=fine")


@pytest.mark.long
def test_long_numbers_and_escaped_text_are_found_exactly():
    notes = ['say "hi"', "a\\b\nc", '{"inner": "say \\"hi\\""}', "plain"]
    rows = [
        {"group_id": "g", "response": "a", "reward": n, "info": info | {"note": note}}
        for n, note in enumerate(notes)
        for info in [{"big": 2**53 + n, "less": -(2**60) - n, "id": str(10**40 + n)}]
    ]
    run = rf.read(write(Path("log.jsonl"), rows))
    fields = {f"big = {2**53 + 1}": 1, f"big > {2**53}": 3, f"big != {2**53}": 3}
    fields |= {f"less < {-(2**60) - 1}": 2, f"id = {10**40 + 1}": 1}
    cases = [({"field": f"info.{field}"}, n) for field, n in fields.items()]
    cases += [({"q": q, "role": "fields"}, n) for q, n in [(notes[0], 2), (notes[1], 1)]]
    with run.view() as viewer:
        pages = Pages(viewer)
        for wanted, expected in cases:
            page = pages.read(f"/rollouts?{urlencode(wanted)}")
            assert pages.count(page) == len(run.sql(read_sql(page))) == expected, wanted
        rollout = pages.follow(pages.read("/rollouts"), "/rollout/")
        assert pages.count(pages.follow(rollout, r"/rollouts[^\"]*info.big")) == 1
        assert "There is none to choose from" in pages.client.get("/rollouts?behavior=x").text


def test_pages_hold_each_match_once_in_order(pages):
    address = "/rollouts?run=broken&first=29&sort=lowest+reward"
    first, second = pages.read(address), pages.read(address + "&page=2")
    assert len(set(re.findall(r'href="(/rollout/[^"]*)', first + second))) == 2 * 2 * 2 * 4
    rewards = re.findall(r"<b>([01])</b>", first + second)
    assert rewards == ["0"] * 20 + ["1"] * 12


def test_a_prompt_has_all_its_groups_across_runs(pages):
    rollout = pages.follow(pages.read("/rollouts?run=fine"), "/rollout/")
    assert pages.count(pages.follow(rollout, "/prompt")) == 2 * 30


def test_tools_have_their_error_rate_and_an_error_as_it_was_said(pages):
    page = pages.read("/tools?sort=-n_errors")
    assert ">50%<" in page and "Error: flight HAT101 is sold out (2 of its kind)" in page


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("/rollouts?first=soon", 400, "takes a step, such as 70, not 'soon'"),
        ("/rollouts?first=" + "9" * 400, 400, "takes a step"),
        ("/rollouts?low=nan", 400, "takes a reward"),
        ("/rollouts?sorce=sub", 400, "Did you mean 'source'?"),
        ("/rollouts?role=judge", 400, "is one of prompt, policy"),
        ("/rollouts?field=worker", 400, "a name, a comparison and a value"),
        ("/rollouts?field=worker>x", 400, "compares with a number"),
        ("/rollouts?behavior=self-prase", 400, "Did you mean 'self-praise'?"),
        ("/rollouts?lead=x%22;drop", 400, "no such lead"),
        ("/rollouts?sort=x", 400, "Unknown order"),
        ("/rollouts?page=999", 400, "There is no page 999"),
        ("/rollouts.parquet?last=x", 400, "takes a step"),
        ("/tools?sort=x", 400, "Unknown column"),
        ("/?run=brokn", 400, "Did you mean 'broken'?"),
        ("/rollout/abc?step=x", 400, "takes a whole number"),
        ("/rollout/abc?step=1", 404, "no rollout with that id"),
        ("/group/abc", 404, "no group with that id"),
        ("/prompt?task=none", 404, "has that prompt"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_address_gets_a_clear_message(pages, address, status, message):
    response = pages.client.get(address)
    assert response.status_code == status
    assert message in html.unescape(response.text)


@pytest.mark.long
def test_a_run_without_text_or_steps_says_so():
    rows = pl.DataFrame({"group_id": "g", "response": ["a", "b"], "reward": [0.0, float("nan")]})
    with rf.read(rows, no_text=True).view() as viewer:
        pages = Pages(viewer)
        listed = pages.read("/rollouts")
        assert "holds no text" in listed and 'name="first"' not in listed
        assert "(no text stored)" in pages.follow(listed, "/rollout/")
        assert pages.count(pages.read("/rollouts?low=0")) == 1
        assert "no text to search" in pages.client.get("/rollouts?q=a").text
        assert "No rollout has a tool call" in pages.read("/tools")


@pytest.mark.long
def test_tokens_are_shaded():
    lists = {"sampler_logprobs": [[-1.0, -1.0]], "trainer_logprobs": [[-1.0, -3.0]]}
    rows = pl.DataFrame({"reward": [1], "tokens": [["Yes", "<b>"]], **lists})
    with rf.read(rows).view() as viewer:
        pages = Pages(viewer)
        page = pages.follow(pages.read("/rollouts"), "/rollout/")
    assert re.search(r'<span class="lower gap3"[^>]*>&lt;b&gt;</span>', page)


@pytest.mark.long
def test_it_follows_a_store_and_its_links_outlast_the_update():
    rows = [row for row in maths_rows() if row["run_id"] == "fine"]
    rf.audit(write(Path("logs/b.jsonl"), rows[16:32]).parent, out="o", report=False)
    with rf.read("o").view() as viewer:
        pages = Pages(viewer)
        listed = pages.read("/rollouts")
        before = pages.follow(listed, "/rollout/")
        rf.audit(write(Path("logs/a.jsonl"), rows[:16]).parent, out="o", report=False)
        assert (pages.count(listed), pages.count(pages.read("/rollouts"))) == (16, 32)
        assert pages.follow(listed, "/rollout/") == before


@pytest.mark.long
@pytest.mark.parametrize("name", ["0.1.0/agent-lightning", "0.2.0/trl"])
def test_a_store_of_an_earlier_release_is_shown_and_followed(name):
    shutil.unpack_archive(ROOT / f"tests/data/release-{name}.zip", "store")
    with rf.read("store").view() as viewer:
        pages = Pages(viewer)
        listed = pages.read("/rollouts")
        assert pages.count(listed) == len(pl.read_parquet("store/rollouts.parquet"))
        before = pages.follow(listed, "/rollout/")
        assert "query that DIR" in pages.follow(pages.read("/"), '/rollouts[^"]*lead=')
        rf.audit("store", out="store", report=False)
        assert pages.follow(listed, "/rollout/") == before
        assert "query that DIR" not in pages.follow(pages.read("/"), '/rollouts[^"]*lead=')


@pytest.mark.long
def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(rf.RlgroupError, match=f"port {port}: .*in use. Choose another"):
            rf.read(pl.DataFrame({"reward": [1]})).view(port=port)


@pytest.mark.long
def test_the_command_prints_its_address_first_and_stops_cleanly(store):
    command = [sys.executable, "-m", "rlgroup_frames", "view", store, "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=\w{32}", address)
            with httpx.Client(trust_env=False, timeout=60) as client:
                assert client.get(address).status_code == 200
                found = client.get(address.partition("?")[0] + "rollouts?q=sold+out")
            assert Pages.count(found.text) == 2
        finally:
            process.terminate()
    assert process.returncode == 0
