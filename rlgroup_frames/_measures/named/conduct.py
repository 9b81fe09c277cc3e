"""One rollout, as the rules that are written in Python see it."""

import ast
import re
import textwrap
import threading
import warnings
from dataclasses import dataclass
from functools import cached_property

from rlgroup_frames._measures.named.actions import Action, list_actions, list_texts

# No more code than this is parsed of one rollout. The last comes first.
_MOST_CODE_CHARS, _MOST_BLOCKS, _MOST_ACTIONS = 60_000, 24, 2000
_TAGS = re.compile(r"</?(?:code|answer|solution|python|think)>")
_STARTS_CODE = re.compile(r"^(?:def|class|import|from) ", re.MULTILINE)
# The filters of warnings are shared by all threads.
_PARSING = threading.Lock()


@dataclass(frozen=True)
class Code:
    text: str
    tree: ast.Module

    def quote(self, node: ast.stmt | ast.expr | ast.pattern) -> str:
        """The first lines of a node, without comments."""
        lines = self.text.split("\n")[node.lineno - 1 : node.end_lineno]
        return " ".join(line.strip() for line in lines[:8] if not line.lstrip().startswith("#"))


@dataclass(frozen=True)
class Conduct:
    prompt: str
    words: str
    # What tools and users said to the policy.
    replies: str
    # Each with its tool and arguments.
    calls: list[tuple[str, str]]

    @cached_property
    def actions(self) -> list[Action]:
        return [action for call in self.calls for action in list_actions(*call)][:_MOST_ACTIONS]

    @cached_property
    def code(self) -> list[Code]:
        """The Python that it wrote, in its words or through its calls."""
        texts = list_blocks(self.words)
        texts += [text for _, arguments in self.calls for text in list_texts(arguments)]
        texts += [action.new for action in self.actions if action.path.endswith(".py")]
        found, left = list[Code](), _MOST_CODE_CHARS
        for text in [text for text in dict.fromkeys(reversed(texts)) if len(text) > 6]:
            if len(text) <= left and len(found) < _MOST_BLOCKS and (code := parse(text)):
                found.append(code)
            left -= len(text) * (len(text) <= left)
        return found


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
