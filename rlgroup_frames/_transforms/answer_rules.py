"""Regular expressions that find the answer in a response, and normalize its spelling.

Each must mean the same to Polars and to DuckDB. `sql/00_presets.sql` is generated from this file.
"""

from dataclasses import dataclass

_DEEPEST_BRACES = 6
_SPACE = r"[ \t\r\n]"
_NUMBER = r"(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?(?:/[0-9]+)?"
# The rest of a sentence. A period inside a number does not end it.
_CLAUSE = r"(?:[^\n.。]|\.[^ \t\r\n])*"
_TAGS = "(?:answer|final_answer|solution)"


def _build_braces_pattern() -> str:
    inside = "[^{}]*"
    for _ in range(_DEEPEST_BRACES):
        inside = rf"(?:[^{{}}]|\{{{inside}\}})*"
    return inside


@dataclass(frozen=True)
class Form:
    """An answer format. The answer is the last match of `find`, with all matches of `trim` cut."""

    # How a message describes the format.
    words: str
    find: str
    trim: str
    # Whether the policy marked the answer as such, so that we do not have to guess.
    marked: bool = True


FORMS = {
    "boxed": Form(
        r"in \boxed{}", rf"\\(?:boxed|fbox) ?\{{{_build_braces_pattern()}\}}", r"^\\[a-z]+ ?\{|\}$"
    ),
    "tags": Form(
        "in <answer> tags", rf"(?s)<{_TAGS}>.*?</{_TAGS}>", rf"(?s)^.*<{_TAGS}>|</{_TAGS}>$"
    ),
    # Several words after #### are more likely a Markdown heading than an answer.
    "hashes": Form(
        "after ####", rf"####[ \t]*(?:[-$(\\0-9]{_CLAUSE}|[^ \t\n#]*\n|[^ \t\n#]*$)", "^####"
    ),
    "phrase": Form(
        'after "the answer is"',
        rf"(?:(?i:answer is)[*:]*|(?i:answer)\**:\**|答案[是为：:]+){_SPACE}*[^ \t\r\n.]{_CLAUSE}",
        r"^(?:(?i:answer is)[*:]*|(?i:answer)\**:\**|答案[是为：:]+)",
    ),
    "choice": Form(
        "as a choice letter",
        r"\([A-J]\)|(?:^|[\n*]|[a-z:] )[A-J](?:[).:*]|$)",
        "[^A-J]",
        marked=False,
    ),
    "whole": Form("as the whole response", r"^[^\n]{0,200}$", "^$", marked=False),
    # In 10-4 the last number is 4.
    "last_number": Form(
        "as the last number", rf"-?{_NUMBER}(?:-{_NUMBER})*", "^.*[0-9]-", marked=False
    ),
}
# The form `auto` takes the first of these that a response has.
AUTO = ["boxed", "tags", "hashes", "phrase", "whole"]

# A quick test for whether a text holds an answer in one of the marked forms.
MARKS_AN_ANSWER = r"\\boxed|</answer>|####|(?i:answer is)"
# Space and end-of-text tokens around a response.
TRAILING = rf"(?:{_SPACE}|<\|[a-z_]+\|>|</s>|<eos>|<end_of_turn>|<｜[^<>]*｜>)+$"
PADDING = rf"^{_SPACE}+|{TRAILING}"

# Markup around an answer. Each entry is a pattern and its replacement.
WRAPPERS = [
    (r"(?s)^.*\n####[ \t]*([^\n]+)\n?$", r"\1"),  # a worked solution that ends in its answer
    (rf"(?s)^.*\\(?:boxed|fbox) ?\{{({_build_braces_pattern()})\}}[^{{}}]*$", r"\1"),
    (rf"(?s)^.*<{_TAGS}>(.*)</{_TAGS}>.*$", r"\1"),
    (r'^\["([^"]*)"\]$', r"\1"),
    (r"\\(?:text|textbf|textit|mathrm|mathbf|mbox|operatorname) ?\{([^{}]*)\}", r"\1"),
]
# Applied in order to both the answer and the reference. `\1` is the first capture group.
SPELLING = [
    *WRAPPERS,
    (r"([0-9a-z)])\*\*([0-9(])", r"\1^\2"),
    (r"\\(?:left|right|displaystyle|[,;!()\[\]$])|\$|\*\*|\^ ?\{? ?\\circ ?\}?|°", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\ |~|\\quad", " "),
    (r"\{,\}", ","),
    (r"\\%", "%"),
    ("−", "-"),
    (rf"^{_SPACE}+|[ \t\r\n.。]+$", ""),
    (r"^\(?([A-J])\)?(?:,|,? or|,? and| ?/) ?\(?([A-J])\)?$", r"\1,\2"),
    (r"^\(?([A-J])(?:\)?|[):] [^\n]*)$", r"\1"),  # a choice, perhaps with its text
    (r"^([A-J])\. ([^\n]*)$", r"\1§\2"),  # the same, or else a name with an initial
    (r"([0-9])(?:,| and) +([0-9]{3})", r"\1;\2"),  # two numbers, not a thousands separator
    (r",? +or +", ";"),
    (r",? +and +", ","),
    # A space between digits means something: 2 1/2 is not 21/2.
    (rf"([0-9]){_SPACE}+([0-9])", r"\1~\2"),
    (rf"{_SPACE}+", ""),
    (r"\\frac([0-9])([0-9])", r"\\frac{\1}{\2}"),
    (r"^[a-zA-Z]=([^=]+)$", r"\1"),
    (r"^(-?)\\frac\{(-?[0-9.]+)\}\{([0-9.]+)\}$", r"\1\2/\3"),
    (r"^(-?[0-9.]+)\\(?:times|cdot)10\^\{?(-?[0-9]+)\}?$", r"\1e\2"),
    (r"^(?:\+|--)([0-9.])", r"\1"),
]

# The kinds of answer, matched against the normalized spelling in lower case.
THOUSANDS = r"^-?[1-9][0-9]{0,2}(?:(?:[,~][0-9]{3})+|(?:,[0-9]{2})+,[0-9]{3})(?:\.[0-9]+)?%?$"
VALUE = r"^(-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)(?:/([0-9]+\.?[0-9]*))?(%?)$"
INTEGER = r"^-?[0-9]+$"
LETTER = r"^[a-j]$"
YES_OR_NO = r"^(?:yes|no)$"
TRUE_OR_FALSE = r"^(?:true|false)$"
# Several numbers or letters, or at least three words.
CANDIDATES = (
    r"^(?:-?[0-9./]+(?:[,;]-?[0-9./]+)+|[0-9]+(?:~[0-9]+){2,}"
    r"|[a-j](?:[,;/][a-j])+|[a-z]{1,14}(?:[,;/][a-z]{1,14}){2,})$"
)
# A reference such as 1988/2009 may list the accepted answers.
ALTERNATIVES = r"^[0-9]{2,}/[0-9]{2,}$"
# Much of the world writes 14.320 for 14320.
DOTTED_THOUSANDS = r"^-?[1-9][0-9]{0,2}(?:\.[0-9]{3})+$"
DECIMAL_COMMA = r"^-?[0-9]+,[0-9]+$"
NO_REFERENCE = r"^(?:none|null|nan|\[\]|\{\}|)$"
# Numbers this close, as a share of the larger, may be one value rounded in two ways.
ROUNDING = 0.02
