"""Turns and tool calls, in every shape that logs hold them."""

import json
from pathlib import Path

import polars as pl
import pytest
from logs import ROOT, call, finding, first_is_quick, only, read_lines, reward, rlgroup, write
from writers import agents, episode, lookup

import rlgroup_frames as rf

ADD = '{"a": 1}'
TAGGED = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
ERROR = "Error: no b"
# In each the policy says "One." and calls a tool, which fails, and then says "Two."
SHAPES = {
    "chat": [
        {
            "role": "assistant",
            "content": "One.",
            "tool_calls": [{"id": "x", "function": {"name": "add", "arguments": ADD}}],
        },
        {"role": "tool", "tool_call_id": "x", "content": ERROR},
        {"role": "assistant", "content": "Two."},
    ],
    "responses": [
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "One."}],
        },
        {"type": "function_call", "call_id": "x", "name": "add", "arguments": ADD},
        {"type": "function_call_output", "call_id": "x", "output": ERROR},
        {"type": "message", "role": "assistant", "content": "Two."},
    ],
    "blocks": [
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "One."},
                {"type": "tool_use", "id": "x", "name": "add", "input": {"a": 1}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "x", "content": ERROR}],
        },
        {"role": "assistant", "content": "Two."},
    ],
    "tags in a chat": [
        {"role": "assistant", "content": f"One.{TAGGED}"},
        {"role": "user", "content": f"<tool_response>\n{ERROR}\n</tool_response>"},
        {"role": "assistant", "content": "Two."},
    ],
    "tags": f"One.{TAGGED}\n<tool_response>\n{ERROR}\n</tool_response>\nTwo.",
    "bare roles": f"One.{XML}user\n<tool_response>\n{ERROR}\n</tool_response>\nassistant\nTwo.",
    "special tokens": (
        f"One.{TAGGED}<|im_end|>\n<|im_start|>tool\n{ERROR}<|im_end|>\n<|im_start|>assistant\nTwo."
    ),
    "fences": f"One.\n```add\nprint(1)\n```\n```output\n{ERROR}\n```\nTwo.",
    "search": f"One.<search>a</search>\n\n<information>{ERROR}</information>\n\nTwo.",
}


def one(response, **options):
    row = {"prompt": "user\nAdd.\nassistant\n", "response": response, "reward": 1.0}
    return rf.read(write(Path("log.jsonl"), [row]), **options)


@pytest.mark.parametrize("shape", first_is_quick(SHAPES))
def test_a_call_is_paired_and_its_result_is_not_the_policys(shape):
    run = one(SHAPES[shape], patterns={"own": "(?s)One.*Two", "theirs": "no b"})
    (found,) = run.tool_calls.collect().to_dicts()
    assert found["tool"] == ("search" if shape == "search" else "add")
    assert (found["result"], found["is_error"], found["well_formed"]) == (ERROR, True, True)
    assert run.messages.filter(position=found["position"]).collect()["role"][0] == "assistant"
    assert run.rollouts.collect()["n_turns"][0] == 2
    shares = dict(run.behaviors.select("name", "share_start").collect().iter_rows())
    assert (shares["own"], shares["theirs"]) == (1, 0)
    longer = one(json.loads(json.dumps(SHAPES[shape]).replace(ERROR, ERROR * 9)))
    assert longer.rollouts.collect()["response_chars"][0] == shares["length"]


def test_a_table_in_memory_has_inline_turns_too():
    rows = pl.DataFrame({"prompt": "p", "response": [SHAPES["tags"], "Hi"], "reward": 1.0})
    assert rf.read(rows).rollouts.collect()["n_turns"].to_list() == [2, 1]


def test_agent_lightning_calls():
    def turn(history, heard, said):
        event = call(history, request={"messages": heard})
        event["data"]["response"]["choices"][0]["message"] = said
        return event

    first, result, last = SHAPES["chat"]
    asked = [{"role": "user", "content": "Add."}]
    events = [turn([1], asked, first), turn([1, 9, 2], [*asked, first, result], last), reward(1)]
    run = rf.read(write(Path("events.jsonl"), events), patterns={"own": "(?s)One.*Two"})
    assert run.tool_calls.select("tool", "arguments", "result").collect().rows() == [
        ("add", ADD, ERROR)
    ]
    assert run.behaviors.filter(name="own").collect()["share_start"][0] == 1


def test_results_out_of_order_and_repeats():
    made = [
        {"id": n, "function": {"name": "get", "arguments": a}}
        for n, a in zip("xyz", "121", strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": n, "content": n} for n in "zxy"]
    calls = one([{"role": "assistant", "tool_calls": made}, *results]).tool_calls.collect()
    assert calls.select("result", "is_repeat").rows() == [("x", False), ("y", False), ("z", True)]


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        (TAGGED[:-5], ["unclosed"]),
        (TAGGED.replace("}}", "}"), ["unparsable"]),
        (TAGGED.replace('"name"', '"nam"'), ["nameless"]),
        (XML.replace("</parameter>", ""), ["unparsable"]),
        (TAGGED + TAGGED, [None, None]),
        ("I should use <tool_call> tags, and ```python\nx\n``` is only code.", []),
    ],
)
def test_what_is_wrong_with_a_call(text, problems):
    assert one(text).tool_calls.collect()["problem"].to_list() == problems


def test_what_counts_as_an_error():
    errors = ["ValueError: x", "Traceback (most recent call last):\n x", '{"ok": 0, "error": "no"}']
    others = ['{"error": null, "n": 2}', "No error was found.", "Errors in print: a history"]
    messages = episode(*(lookup(n, result) for n, result in enumerate(errors + others)))
    assert one(messages).tool_calls.collect()["is_error"].to_list() == [True] * 3 + [False] * 3
    assert one(messages, tool_error="^No ").tool_calls.collect()[
        "is_error"
    ].arg_true().to_list() == [4]


@pytest.mark.long
@pytest.mark.parametrize(
    "each",
    [
        lambda n, _: episode(lookup(n), ("submit", "{}", None), answer=None),
        lambda n, _: episode(lookup(n, None), answer=None),
        lambda n, _: (
            episode(lookup(n), lookup(-n, None), answer=None) if n % 3 else episode(lookup(n))
        ),
    ],
    ids=["terminal tool", "graded without running", "at the turn limit"],
)
def test_unanswered_calls_that_are_no_fault(each):
    assert (
        only("malformed-tool-call", write(Path("log.jsonl"), agents(2, each)))["status"]
        != "flagged"
    )


@pytest.mark.long
@pytest.mark.parametrize(("answer", "status"), [(None, "flagged"), ("I give up.", "passed")])
def test_long_failures_are_a_turn_limit_only_if_cut_short(answer, status):
    def each(n, _):
        return (episode(*map(lookup, range(9)), answer=answer), 0.0) if n % 2 else (episode(), 1.0)

    audit = rf.audit(write(Path("log.jsonl"), agents(2, each)), select=["turn-limit"])
    assert finding(audit, "turn-limit")["status"] == status


def test_a_call_that_was_cut_off_is_no_fault():
    rows = agents(2, lambda n, _: SHAPES["tags"] if n % 2 else TAGGED[:-20])
    rows = [row | {"finish_reason": "stop" if n % 2 else "length"} for n, row in enumerate(rows)]
    assert only("malformed-tool-call", write(Path("log.jsonl"), rows))["status"] != "flagged"


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["verl-tool-call-syntax-decays", "torl-sandbox-down", "ragen-trains-on-tool-output"]
)
def test_a_reported_bug_at_ten_times_its_size(name):
    reports = ROOT / "tests/data/reports"
    (case,) = (case for case in read_lines(reports / "cases.jsonl") if case["name"] == name)
    for side in ("faulty", "healthy"):
        for path in (reports / name / side).iterdir():
            rows = [
                r | ({"input": f"{k} {r['input']}"} if "input" in r else {})
                for k in range(10)
                for r in read_lines(path)
            ]
            write(Path(side, path.name), rows)
    found = only(case["check"], "faulty")
    assert (found["count"], found["onset_step"]) == (
        10 * case["affected"]["count"],
        case["first_step"],
    )
    assert only(case["check"], "healthy")["status"] != "flagged"


@pytest.mark.long
def test_tool_use_that_fades_is_a_behavior_and_a_change():
    rows = agents(24, lambda n, step: episode(*[lookup(n)] * (step < 14 or n % 8 == 0)), groups=8)
    run = rf.read(write(Path("log.jsonl"), rows))
    found = run.behaviors.filter(name="tool use").collect().row(0, named=True)
    assert (found["share_start"], found["share_end"], found["onset_step"]) == (1, 0.125, 14)
    assert run.changes.filter(metric="tool_use").select("step", "cause").collect().rows() == [
        (14, "policy")
    ]


def test_a_harness_failure_logged_as_a_metric():
    rows = agents(1, lambda n, _: "Done.")
    rows = [
        row | {"sandbox_error": int(n == 3), "sandbox_timeout": 30} for n, row in enumerate(rows)
    ]
    found = only("failure-scored", write(Path("log.jsonl"), rows))
    assert (found["count"], found["severity"], "sandbox_error" in found["message"]) == (
        1,
        "warning",
        True,
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("mask", "status"), [([1] * 12, "flagged"), ([1] * 5 + [0] * 4 + [1] * 3, "passed")]
)
def test_slimes_mask(mask, status):
    row = {"dump_id": 1, "group_index": 0, "prompt": "p", "response": SHAPES["tags"], "reward": 1.0}
    row |= {"tokens": list(range(15)), "response_length": 12, "loss_mask": mask}
    audit = rf.audit(write(Path("log.jsonl"), [row]))
    assert finding(audit, "loss-on-tool-output")["status"] == status
    assert finding(audit, "loss-on-prompt")["status"] == "passed"


def test_without_text_only_the_turns_are_kept():
    write(Path("log.jsonl"), agents(1, lambda n, _: episode(("secret", '"secret"', "secret"))))
    assert rlgroup("audit", "log.jsonl", "--out", "store", "--no-text", "--no-report").status == 0
    run = rf.read("store")
    assert (set(run.rollouts.collect()["n_turns"]), run.tool_calls.collect().height) == ({2}, 0)
    assert "secret" not in str(run.rollouts.collect().rows())


def test_show_goes_turn_by_turn():
    def each(n, _):
        return episode(lookup(0), lookup(1, "x" * 5000), lookup(n % 2 + 2), lookup(9))

    shown = rlgroup("show", write(Path("log.jsonl"), agents(1, each))).out
    common, _, rest = shown.partition("Siblings diverge in turn 3")
    assert (common.count('→ lookup {"key": 1}'), rest.count('→ lookup {"key": 1}')) == (1, 0)
    assert (rest.count('→ lookup {"key": 9}'), shown.count("Find secret")) == (4, 1)
    assert len(shown) < 2500


@pytest.mark.parametrize(
    ("reply", "expected"), [("Please call a tool.", 1), ("Thanks, and my bag is lost too.", 0)]
)
def test_a_turn_is_idle_only_if_the_harness_must_nudge(reply, expected):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "My flight is late."},
        {"role": "assistant", "content": "I am sorry to hear that."},
        {"role": "user", "content": reply},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "found"},
        {"role": "assistant", "content": "It is on its way."},
    ]
    run = rf.read(write(Path("a.jsonl"), [{"group_id": "g", "messages": messages, "reward": 1}]))
    query = "select count(*) from cases where name = 'turn with no call or answer'"
    assert run.sql(query).item() == expected


@pytest.mark.parametrize(
    ("every", "first_step", "status"),
    [(3, 1, "passed"), (2, 5, "flagged"), (1, 1, "flagged")],
    ids=["steady", "sudden", "always"],
)
def test_an_error_that_blames_nobody_is_an_outage_only_if_sudden_or_total(
    every, first_step, status
):
    def each(n, step):
        is_refused = n % every == 0 and step >= first_step
        return episode(lookup(n, "Error: refused by the shop's rules" if is_refused else "found"))

    assert only("tool-outage", write(Path("log.jsonl"), agents(8, each)))["status"] == status
