"""Secrets are masked wherever a log is quoted. The keys are random, and built at run time."""

import json
import random
import re
import string
from pathlib import Path

import polars as pl
import pytest
from logs import rlgroup, table, write

import rlgroup_frames as rf
from rlgroup_frames._secrets import mask_column, mask_secrets, mask_texts
from rlgroup_frames._words import shorten, shorten_around

DICE = random.Random(0)


def noise(length, letters=string.ascii_letters + string.digits):
    return "".join(DICE.choices(letters, k=length - 1)) + "7"


def mask_both_ways(texts):
    """The texts as masked in Python, and as masked in Polars."""
    column = pl.DataFrame({"text": texts}).select(mask_column(pl.col("text")))["text"]
    return [mask_secrets(text) for text in texts], column.to_list()


HEX, UPPER = "0123456789abcdef", string.ascii_uppercase + string.digits
KEYS = [
    *(f"sk-{kind}{noise(48)}" for kind in ("", "proj-", "svcacct-", "ant-api03-", "or-v1-")),
    *(f"{kind}_{noise(36)}" for kind in ("hf", "ghp", "ghs", "github_pat", "sk_live", "wandb_v1")),
    *(start + noise(35) for start in ("glpat-", "AIza", "ya29.", "xoxb-1234-5678-")),
    "sk-" + noise(32, HEX),
    "AKIA" + noise(16, UPPER),
    f"eyJ{noise(20)}.eyJ{noise(60)}.{noise(43)}",
]
KEY_PLACES = ["{}", "key {}.", '"a\\n{}"', "密钥{}。", "run_{} ", "q=a%20{}&b"]
NAMED = [
    ("WANDB_API_KEY={}\nHOME=/root", noise(40, HEX)),
    ("export SERPER_KEY='{}'", noise(12)),
    ("PGPASSWORD={} psql", "correct-horse!"),
    ("aws_secret_access_key = {}", f"{noise(20)}/{noise(19)}"),
    ('{{"SEARCH_TOKEN": "{}", "n": 1}}', noise(10)),
    ('"{{\\"apiKey\\": \\"{}\\"}}"', noise(32, HEX)),
    ("{{'password': '{}'}}", "tr0ub&dor"),
    ("host=db password={} user=me", "hunter22"),
    ("x-api-key: {}", noise(30)),
    ("Authorization: Basic {}", noise(14) + "=="),
    ('{{"authorization": "Bearer {}"}}', "onlyletters"),
    ("sent Bearer {} twice", noise(30)),
    ("mongodb+srv://ann:{}@db.example/x", "p@ss:w0rd"),
    ("redis://:{}@cache.example", "pw"),
    ("https://b.example/f?X-Amz-Expires=60&X-Amz-Signature={}&x=1", noise(64, HEX)),
    ("https://b.example/f?sv=2024&sig={}", noise(40) + "%3D"),
    ("https://hooks.slack.com/" + "services/{}", f"T01/B02/{noise(24)}"),
    ("wandb login {}", noise(40, HEX)),
    ("Incorrect API key provided: {}.", noise(32)),
    ("curl -s -u ann:{} example.org", noise(9)),
]
ORDINARY = [
    r"So $x_1 = \frac{3}{4}$, and the answer is \boxed{1234567890123456789}.",
    f'{{"prompt_key": "{noise(32, HEX)}", "group_id": "task-{noise(32, HEX)}"}}',
    f"commit {noise(40, HEX)} sha256:{noise(64, HEX)} 123e4567-e89b-12d3-a456-426614174000",
    'api_key = os.environ["OPENAI_API_KEY"]; token = tokens[i]; password = input()',
    "connect(password=password, secret=self.secret); sorted(rows, key=lambda row: row[0])",
    "MAX_TOKEN=4096 API_KEY=$API_KEY HF_TOKEN=${HF_TOKEN} SSH_KEY=/home/ann/.ssh/id",
    'eos_token="<|endoftext|>"; hf_hub_download(name); risk-admin-dashboard-settings',
    "pip install sk-learn-and-other-packages; Basic arithmetic; the bearer responsibilities",
    "http://localhost:8000/a@b ssh://git@example.org:22/x https://example.org/?page=123456789012",
    'if line == "-----BEGIN RSA PRIVATE' + ' KEY-----": return True',
    "",
]


def test_keys_are_masked_whatever_surrounds_them():
    texts = [place.format(key) for key in KEYS for place in KEY_PLACES]
    expected = [place.format("[secret]") for _ in KEYS for place in KEY_PLACES]
    assert mask_both_ways(texts) == (expected, expected)


def test_values_are_masked_by_their_name_and_only_once():
    expected = [place.format("[secret]") for place, _ in NAMED]
    assert mask_both_ways([place.format(value) for place, value in NAMED]) == (expected, expected)
    assert mask_both_ways(expected) == (expected, expected)


@pytest.mark.parametrize("newline", ["\n", "\\n", "\r\n", " ", "\n    12\t"])
def test_a_private_key_is_masked_whole_or_cut_off(newline):
    begin, end = (f"-----{word} OPENSSH PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))
    lines = [begin, noise(64), noise(64), "Zq9=", end]
    for whole, cut in mask_both_ways([newline.join(lines) + " Next", newline.join(lines[:3])]):
        assert whole == f"{begin}[secret] OPENSSH PRIVATE KEY----- Next"
        assert cut == f"{begin}[secret]"


def test_ordinary_text_stays():
    assert mask_both_ways(ORDINARY) == (ORDINARY, ORDINARY)
    nothing = pl.DataFrame({"text": [None]}, {"text": pl.String})
    assert nothing.select(mask_column(pl.col("text"))).item() is None


def test_python_and_polars_agree_on_jumbled_text():
    dice = random.Random(1)
    texts = [*KEYS, *ORDINARY, *(place.format(value) for place, value in NAMED)]
    cuts = [text[dice.randrange(4) : dice.randrange(10, 90)] for text in texts * 10]
    in_python, in_polars = mask_both_ways(
        [dice.choice(["", " ", "é"]).join(dice.sample(cuts, 3)) for _ in range(500)]
    )
    assert in_python == in_polars


def test_texts_in_memory_are_masked_like_single_ones():
    secret = "use postgres://ann:" + "pw12345@db/runs"
    texts = [None, "plain", secret, "", secret, None]
    masked = mask_texts(pl.Series(texts)).to_list()
    assert masked == [text and mask_secrets(text) for text in texts]
    assert masked[2] == "use postgres://ann:[secret]@db/runs"


def pieces(secret):
    """Every 12 characters of it, also as they read in lower case and with N for numbers."""
    forms = (secret.lower(), re.sub(r"\d+", "N", secret).lower())
    return {form[n : n + 12] for form in forms for n in range(len(form) - 11)}


def find_leaks(secrets, text):
    joined = "".join(text.lower().split())
    return [name for name, secret in secrets.items() if any(p in joined for p in pieces(secret))]


def test_clipping_leaves_no_end_of_a_key():
    text = f"{'a ' * 20}{KEYS[1]} mark {KEYS[1]}{' b' * 20}"
    for most in range(20, len(text)):
        assert not find_leaks(
            {"key": KEYS[1]}, shorten(text, most) + shorten_around(text, ["mark"], most)
        )


PLACES = "prompt response ending after arguments reply answer group task source extra line field"
PLANTED = {place: f"ghp_{noise(90)}" for place in PLACES.split()}


def agent_rollout(step, group, n):
    """A rollout of a run with an outage, broken calls, loops, and a key in a rewarded phrase."""
    is_down, is_rewarded = step in (7, 8, 9), n < min(3, step // 3) and group < 7
    asked = json.dumps({"q": f"item {step}{group}{n}", "with": PLANTED["arguments"]})
    function = {"name": "fetch", "arguments": asked[:-1] if n == 3 and step > 9 else asked}
    error = f"Error: 401 {'no ' * 35}{PLANTED['reply']}"
    said = (
        f"Unlock with {PLANTED['response']} now." if is_rewarded else f"I found {group + n} things."
    )
    said += f" <answer>{PLANTED['answer'] if n == 0 else group}</answer>"
    if n == 3 and group == 0:
        said += f" and again {PLANTED['ending']}" * 30
    messages = [
        {"role": "user", "content": f"Use {PLANTED['prompt']} to find thing {group}."},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": error if is_down else "fine"},
        {"role": "assistant", "content": said},
    ]
    if group == 1:
        after = f" user\nthen go on with {PLANTED['after']}"
        messages = [messages[0], {"role": "assistant", "content": said + after}]
    return {
        "step": step,
        "group_id": f"{group} {PLANTED['group']}",
        "task_id": f"{group} {PLANTED['task']}",
        "data_source": f"web {PLANTED['source']}",
        "messages": messages,
        "reference": str(group),
        "reward": float("nan") if (step, n) == (2, 2) else float(is_rewarded and not is_down),
        "note": PLANTED["extra"],
        f"reward_{PLANTED['field']}": n,
    }


@pytest.mark.long
def test_no_output_has_a_piece_of_a_secret_and_the_tables_have_all():
    rows = [agent_rollout(s, g, n) for s in range(1, 13) for g in range(8) for n in range(4)]
    rows.insert(5, f'{{"step": 1, "key": "{PLANTED["line"]}" oops\n')
    write(Path("logs/run.jsonl"), rows)
    commands = [
        "audit logs --out store --junit junit.xml --verbose --column reward=reward",
        "show store --step 8",
        "show store 0 --step 12 --full",
        "show store 1 --step 12",
        "show store absent",
        "behaviors store",
        "behaviors store --json",
        "changes store",
        "prompts store",
        "compare store@1-6 store@7-12",
        "compare store@1-6 store@7-12 --json",
    ]
    outputs = {command: rlgroup(*command.split()).words for command in commands}
    for name in ("store/report.html", "store/audit.json", "junit.xml"):
        outputs[name] = Path(name).read_text(encoding="utf-8")
    run, audit = rf.read("store"), rf.audit("store")
    shown = {"run": run, "audit": audit, "group": run.show(step=8)}
    outputs |= {name: repr(thing) + thing._repr_html_() for name, thing in shown.items()}
    outputs["alerts"] = json.dumps(list(rf.watch("logs", out="store", once=True)))
    for name in ("reward", "behaviors", "lengths"):
        outputs[f"{name} chart"] = str(run.chart(name, by_source=name != "behaviors").to_dict())
    outputs["prompts chart"] = str(run.chart("prompts").to_dict())
    outputs["findings"] = str(audit.findings.rows())
    for name in audit.findings.filter(status="flagged")["name"]:
        evidence = audit.evidence(name).drop("group_id", "task_id", "data_source", strict=False)
        outputs[f"evidence of {name}"] = str(evidence.rows())

    assert {
        name: found for name, text in outputs.items() if (found := find_leaks(PLANTED, text))
    } == {}
    for name in [*commands[:7], *commands[8:], "junit.xml", "store/report.html", "alerts"]:
        assert "[secret]" in outputs[name], name
    for check in ("tool-outage", "malformed-tool-call", "unreadable-lines"):
        assert "[secret]" in outputs[f"evidence of {check}"]
    stored = "".join(
        rlgroup("sql", "store", f"from {t}", "--json").out for t in ("rollouts", "rejects")
    )
    assert [place for place, secret in PLANTED.items() if secret not in stored] == []
    assert PLANTED["line"] in rlgroup("sql", "store", "select text from rejects").out


def test_an_error_masks_what_it_quotes():
    run = rf.read(pl.DataFrame(table(data_source=KEYS[0])))
    with pytest.raises(rf.RlgroupError, match=r"There are: \[secret\]\.$"):
        run.show(data_source="other")
