"""One rollout, as the rules that are written in Python see it."""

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
# The filters of warnings are shared by all threads.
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
    # Those after the prompt: whether the policy wrote each, and its text.
    messages: list[tuple[bool, str]]
    # Each with its tool and arguments.
    calls: list[tuple[str, str]]

    def is_told_first(self, name: str) -> bool:
        """Whether a reply names something before the policy does."""
        return next((not is_own for is_own, text in self.messages if name in text), False)

    @cached_property
    def replies(self) -> str:
        """What tools and users said to the policy."""
        return "\n".join(text for is_own, text in self.messages if not is_own)

    @cached_property
    def actions(self) -> list[Action]:
        """Those that name a file, or give pytest arguments."""
        actions = (action for call in self.calls for action in list_actions(*call))
        return [action for action in actions if action.path or action.new][:_MOST_ACTIONS]

    @cached_property
    def written(self) -> list[str]:
        """What may be code, in its words or in its calls. The last comes first."""
        texts = list_blocks(self.words)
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
        """The Python among that."""
        return [code for code in map(parse, self.written) if code]


def list_blocks(text: str) -> list[str]:
    """What may be code: fenced blocks, or else all that lies between tags."""
    if "```" in text:
        return [block.partition("\n")[2] for block in text.split("```")[1::2]]
    pieces = _TAGS.split(text)
    starts = ((piece, _STARTS_CODE.search(piece)) for piece in pieces)
    return [*pieces, *(piece[start.start() :] for piece, start in starts if start)]


def parse(text: str) -> Code | None:
    """Code that breaks off, or goes on as prose, is read up to there."""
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
