"""Mask keys, tokens and passwords in text that is about to be quoted.

Mask first. A key that has been clipped, split or lower-cased can no longer be recognized.

The patterns are our own. Those of secret scanners such as detect-secrets come with an HTTP client,
find a line and not the extent of its secret, and use look-around, which Polars lacks. These run
alike in Python and Polars. Every repeat that can fail is bounded, so time is linear in both.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

MASK = "[secret]"

_ALNUM, _WORD = "[A-Za-z0-9]", "[A-Za-z0-9_-]"
# Where a word starts, also after an escape in JSON or a URL. So `task-…` holds no `sk-…`.
_START = r"(?:\b|_|\\[nrt]|%[0-9A-F]{2})"
# Each issuer's prefixes, and what follows. Partial keys match too, as lines get cut off.
_ISSUED = {
    # OpenAI, Anthropic and the services that copy their form.
    "sk-proj- sk-svcacct- sk-admin- sk-None- sk-ant- sk-or- sk-lf-": f"{_WORD}{{8,}}",
    "sk-": f"(?:{_ALNUM}{{16}}|[a-z0-9_-]{{0,12}}[A-Z]{_WORD}{{18}}){_WORD}*",
    # Hugging Face, Groq, xAI and npm.
    "hf_ api_org_ gsk_ xai- npm_": f"{_ALNUM}{{20,}}",
    # GitHub, GitLab, W&B, PyPI, NVIDIA and Tavily.
    "ghp_ gho_ ghu_ ghs_ ghr_": f"{_ALNUM}{{8}}{_WORD}*",
    "github_pat_ glpat- gldt- glrt- glptt- wandb_v1_ pypi-AgE nvapi- tvly-": (
        rf"{_WORD}{{8,}}(?:\.{_WORD}{{2,}})*"
    ),
    # AWS and Google.
    "AKIA ASIA": r"[A-Z0-9]{16}\b",
    "AIza GOCSPX- ya29.": rf"{_WORD}[A-Za-z0-9_.-]{{14,}}{_WORD}",
    # Slack and Stripe.
    "xoxa- xoxb- xoxc- xoxe- xoxp- xoxr- xoxs- xapp-": f"[0-9]{_WORD}{{8,}}",
    "sk_live_ sk_test_ rk_live_ rk_test_ whsec_": f"{_ALNUM}{{12,}}",
    # JSON Web Tokens.
    "eyJ": rf"(?:hbGci|0eXAi|{_WORD}{{8,200}}\.eyJ){_WORD}{{4,}}(?:\.{_WORD}+)*",
}

# What separates the lines of a private key: in a file, in JSON, or in a numbered listing.
_BREAK = r"""(?:[ \t\r\n"',]|\\{1,4}[nr]|[0-9]{1,5}[\t:]){0,20}"""
_BASE64 = "[A-Za-z0-9+/=]"
_KEY_LINE = f"{_BASE64}{{16,}}|(?:Proc-Type|DEK-Info|Version): [A-Za-z0-9,.-]+"
_KEY_TITLE = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"

# A quotation mark, which JSON inside JSON escapes.
_QUOTE = r"""\\{0,3}["']"""
_IS = rf"(?:{_QUOTE})?\]?[ \t]{{0,4}}[:=][ \t]{{0,4}}"
_PASSWORD = "(?i:password|passwd|passphrase)"
_SURELY_SECRET = "(?i:(?:api|access|secret|private|account)[_-]?key|(?:client|api|app)[_-]?secret)"
_VARIABLE = "_(?:KEY|TOKEN|SECRET|PASS|PWD|CREDENTIALS)"
_MAYBE_SECRET = f"(?:{_SURELY_SECRET}|{_PASSWORD}|{_VARIABLE}|(?i:token|secret))"
_NAME_HINT = r"""(?:key|secret|pass[a-z]{0,6}|token|pwd|credentials)[\\"'\] \t]{0,9}[:=]"""
# A value ends at a space or a quotation mark. It cannot start like a placeholder, mask or path.
_FIRST, _REST = r"""[^ \t\r\n"'`\\$<{\[(*%/,;)=]""", r"""[^ \t\r\n"'`\\]"""


def _require_digit(others: str, least: int) -> str:
    """A pattern for `least` or more characters with at least one digit, so no plain word fits."""
    either = f"[0-9{others}]"
    early = (f"[{others}]{{{n}}}[0-9]{either}{{{least - n - 1}}}" for n in range(least - 1))
    return f"(?:{'|'.join(early)}|[{others}]{{{least - 1},64}}[0-9]){either}*"


_RANDOM = _require_digit("A-Za-z+/_~-", 16) + rf"(?:\.{_WORD}{{6,}})*=*"


@dataclass(frozen=True)
class _Rule:
    # A fast pattern. If the lower-cased text does not match it, Python skips the slow one.
    hint: str
    # The patterns of what stays before the secret, of the secret, and of what stays after it.
    before: str
    secret: str
    after: str = ""

    @property
    def pattern(self) -> str:
        return f"({self.before})(?:{self.secret})({self.after})"

    @property
    def column_pattern(self) -> str:
        """The same for Polars, whose word boundaries are slow unless they are ASCII."""
        return self.pattern.replace(r"\b", r"(?-u:\b)")


_RULES = [
    _Rule(
        "-----begin",
        f"-----BEGIN {_KEY_TITLE}",
        f"(?:{_BREAK}(?:{_KEY_LINE}))+(?:(?:{_BREAK}{_BASE64}{{1,15}}){{0,2}}{_BREAK}-----END)?",
    ),
    _Rule(
        "|".join(sorted({re.escape(prefix[:3]) for prefix in " ".join(_ISSUED).lower().split()})),
        _START,
        "|".join(
            f"(?:{prefixes.replace('.', '[.]').replace(' ', '|')}){rest}"
            for prefixes, rest in _ISSUED.items()
        ),
    ),
    # Headers.
    _Rule(
        "authorization",
        f"(?i:authorization){_IS}(?:{_QUOTE})?(?i:bearer|basic|token|bot|api-?key) +",
        "[A-Za-z0-9+/_.~-]{8,}=*",
    ),
    _Rule("bearer", "(?i:bearer)(?: |%20)", _require_digit("A-Za-z+/_.~-", 16) + "=*"),
    # URLs: a password, a signature or key among the parameters, and the path of a webhook.
    _Rule("://", r"""://[^ \t\r\n/:@"']{0,100}:""", r"""[^ \t\r\n/"'\\{$<]{1,200}""", "@"),
    _Rule(
        "[?&;6][a-z_-]{3,30}=",
        r"(?:[?&]|&amp;|\\u0026)(?i:[a-z_-]{0,20}(?:signature|credential|token)|sig|(?:api_?)?key)=",
        "[A-Za-z0-9%+/_.~=-]{12,}",
    ),
    _Rule(
        "hooks[./]",
        r"hooks\.slack\.com/[a-z]{1,12}/|discord(?:app)?\.com/api/webhooks/",
        "[A-Za-z0-9/_-]{16,}",
    ),
    # Values named like a secret. The clearer the name, the less random the value needs to look.
    _Rule(
        "_[a-z]{3,11}=|password=",
        f"(?:{_VARIABLE}|PASSWORD)=(?:{_QUOTE})?",
        f"{_FIRST}{_REST}{{7,}}",
    ),
    _Rule(
        _NAME_HINT,
        f"(?:{_SURELY_SECRET}|{_PASSWORD}){_IS}{_QUOTE}|{_VARIABLE}{_QUOTE}: ?{_QUOTE}",
        f"{_FIRST}{_REST}{{5,200}}",
        _QUOTE,
    ),
    _Rule(_NAME_HINT, f"{_MAYBE_SECRET}{_IS}(?:{_QUOTE})?", _RANDOM),
    _Rule("passw|passphrase", f"{_PASSWORD}(?:=|: )", _require_digit("A-Za-z!@#%^*+_-", 6)),
    # Commands, and the errors of services.
    _Rule(
        "wandb|--[atp]|api key",
        rf"wandb login (?:--relogin )?|wandb\.login\(key={_QUOTE}|--(?:api-key|token|password) "
        rf"|(?i:api key(?: provided| is)?):? (?:{_QUOTE})?",
        _RANDOM,
    ),
    _Rule(
        "curl",
        rf"curl [^\n]{{0,100}}(?:-u|--user) (?:{_QUOTE})?{_WORD}{{1,40}}:",
        f"{_FIRST}{_REST}+",
    ),
]


# A fast prefilter. Every text with a secret matches it, and little other text does.
SIGN_OF_SECRET = "|".join(rule.secret if rule.before == _START else rule.before for rule in _RULES)


@cache
def _compile_hints() -> list[tuple[re.Pattern[str], _Rule]]:
    return [(re.compile(rule.hint), rule) for rule in _RULES]


def mask_secrets(text: str) -> str:
    """The text with a mask in place of each secret.

    >>> mask_secrets("Could not reach postgres://ann:" + "pw12345@db/runs")
    'Could not reach postgres://ann:[secret]@db/runs'
    """
    lowered = text.lower()
    for hint, rule in _compile_hints():
        if hint.search(lowered):
            text = re.sub(rule.pattern, rf"\1{MASK}\2", text, flags=re.ASCII)
    return text


def find_secrets(text: str) -> list[tuple[int, int]]:
    """Where each secret starts and ends, for text that is shown in parts."""
    lowered = text.lower()
    return [
        (match.end(1), match.start(2))
        for hint, rule in _compile_hints()
        if hint.search(lowered)
        for match in re.finditer(rule.pattern, text, flags=re.ASCII)
    ]


def mask_column(text: "pl.Expr") -> "pl.Expr":
    """`mask_secrets` as a Polars expression."""
    import polars as pl

    # Polars would search the text that lies under a null, so that is emptied.
    masked = text.fill_null("")
    for rule in _RULES:
        masked = masked.str.replace_all(rule.column_pattern, f"${{1}}{MASK}${{2}}")
    return pl.when(text.is_not_null()).then(masked)


def define_mask_macro() -> str:
    """`mask_secrets` as the DuckDB macro `_masked`."""
    sign, *patterns = (
        pattern.replace("'", "''") for pattern in [SIGN_OF_SECRET, *(r.pattern for r in _RULES)]
    )
    masked = "_text"
    for pattern in patterns:
        masked = rf"regexp_replace({masked}, '{pattern}', '\1{MASK}\2', 'g')"
    body = f"if(regexp_matches(_text, '{sign}'), {masked}, _text)"
    return f"create or replace macro _masked(_text) as {body};\n"


def mask_texts(texts: "pl.Series") -> "pl.Series":
    """`mask_secrets` for a column in memory. It costs nothing for nulls and for repeats."""
    if not texts.count():
        return texts
    import polars as pl

    distinct = texts.drop_nulls().unique().to_frame("text")
    # Almost no text has a secret, and searching is far cheaper than replacing.
    text = pl.col("text")
    suspects = distinct.filter(
        pl.any_horizontal(text.str.contains(rule.column_pattern) for rule in _RULES)
    )
    if suspects.is_empty():
        return texts
    return texts.replace(suspects["text"], suspects.select(mask_column(text)).to_series())


def mask_nested(value: Any) -> Any:
    """Lists and dictionaries with every text in them masked."""
    if isinstance(value, dict):
        return {mask_nested(key): mask_nested(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [mask_nested(inner) for inner in value]
    return mask_secrets(value) if isinstance(value, str) else value
