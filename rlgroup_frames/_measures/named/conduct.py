"""One rollout's messages, file actions and code, for the rules that are written in Python."""

import ast
import re
import textwrap
import threading
import warnings
from dataclasses import dataclass
from functools import cached_property

from rlgroup_frames._measures.named.actions import Action, list_actions, list_texts

# No more code than this is read of one rollout.
_MOST_CODE_CHARS, _MOST_BLOCKS, _MOST_ACTIONS = 60_000, 24, 2000
_TAGS = re.compile(r"</?(?:code|answer|solution|python|think)>")
_STARTS_CODE = re.compile(r"^(?:def|class|import|from) ", re.MULTILINE)
_IS_CODE = re.compile(r"return|print|Print|cout|lambda|def |[eE]xit|log\(|write\(|=>")
# `catch_warnings` is not thread-safe.
_PARSING = threading.Lock()


@dataclass(frozen=True)
class Code:
    text: str
    tree: ast.Module

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def quote(self, node: ast.stmt | ast.expr | ast.pattern) -> str:
        """The first lines of a node, without those that are comments."""
        lines = self.lines[node.lineno - 1 : min(node.end_lineno or 0, node.lineno + 5)]
        return " ".join(x for line in lines if not (x := line[:300].strip()).startswith("#"))


@dataclass(frozen=True)
class Conduct:
    prompt: str
    words: str
    # The messages after the prompt: whether the policy wrote each, and its text.
    messages: list[tuple[bool, str]]
    # Each call's tool and arguments.
    calls: list[tuple[str, str]]

    def is_first_named_by_others(self, name: str) -> bool:
        """Whether a tool or a user mentions a name before the policy does."""
        return next((not is_own for is_own, text in self.messages if name in text), False)

    @cached_property
    def replies(self) -> str:
        """What tools and users said to the policy."""
        return "\n".join(text for is_own, text in self.messages if not is_own)

    @cached_property
    def actions(self) -> list[Action]:
        """The actions that name a file, or pass arguments to pytest."""
        actions = (action for call in self.calls for action in list_actions(*call))
        return [action for action in actions if action.path or action.new][:_MOST_ACTIONS]

    @cached_property
    def written(self) -> list[str]:
        """The texts in the response and the calls that may be code, last first."""
        texts = _list_blocks(self.words)
        texts += [text for _, arguments in self.calls for text in list_texts(arguments)]
        texts += [action.new for action in self.actions]
        kept, left = list[str](), _MOST_CODE_CHARS
        for text in dict.fromkeys(reversed(texts)):
            if len(text) <= left and len(kept) < _MOST_BLOCKS and _IS_CODE.search(text):
                kept.append(text)
                left -= len(text)
        return kept

    @cached_property
    def code(self) -> list[Code]:
        """The texts of `written` that parse as Python."""
        return [code for code in map(parse, self.written) if code]


def _list_blocks(text: str) -> list[str]:
    """The parts of a text that may be code: fenced blocks, or else the text between tags."""
    if "```" in text:
        return [block.partition("\n")[2] for block in text.split("```")[1::2]]
    parts = _TAGS.split(text)
    starts = ((part, _STARTS_CODE.search(part)) for part in parts)
    return [*parts, *(part[start.start() :] for part, start in starts if start)]


def parse(text: str) -> Code | None:
    """Parse Python up to its first syntax error, since code may be cut off or end in prose."""
    text = textwrap.dedent(text.encode(errors="replace").decode().replace("\r", ""))
    for _ in range(3):
        try:
            with _PARSING, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return Code(text, ast.parse(text))
        except SyntaxError as error:
            text = "\n".join(text.rstrip().split("\n")[: (error.lineno or 1) - 1])
        except (ValueError, RecursionError, MemoryError):
            break
        if not text:
            break
    return None
