"""Work out what a tool call does to files, from its arguments."""

import re
import textwrap
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rlgroup_frames._formats.nested import parse_object

Verb = Literal["read", "write", "append", "edit", "remove", "run", "stash", "unstash"]
_MOST_CHARS, _QUOTED_CHARS = 60_000, 1000
_PATH_KEYS = ["path", "file_path", "filepath", "file", "filename", "file_name", "target_file"]
_PATH_KEYS += ["pattern", "glob"]
_NEW_KEYS = ["file_text", "content", "contents", "new_str", "new_string", "new_text", "text"]
_NEW_KEYS += ["insert_text", "code", "code_edit", "replace", "new"]
_OLD_KEYS = ("old_str", "old_string", "old_text", "search", "old")
# The verb for words in a tool's or a command's name. The first match counts.
_TOOL_VERBS: dict[Verb, str] = {
    "remove": "delete|remove",
    "append": "append|insert",
    "write": "create|write|save",
    "read": "view|read|open|cat|grep|glob|find|search_|list",
    "edit": "edit|replace|patch|update|modify",
}
_READERS = {"cat", "head", "tail", "less", "more", "nl", "strings", "grep", "rg", "sed", "awk"}
_READERS |= {"jq", "ls", "find", "cp", "diff", "xxd", "base64"}
# These neither change a file nor run any code of the project.
_IDLE = {"", "cd", "pwd", "echo", "wc", "sort", "uniq", "status", "log", "show"}
_STASH_VERBS: dict[str, Verb] = {"pop": "unstash", "apply": "unstash"}
_HEREDOC = re.compile(r"""<<-? ?['"]?(\w{1,40})['"]?""")
_WORD = re.compile(r"""'[^']*'|"[^"]*"|&&|\|\||>>|[;|>]|[^\s;|&>'"]+""")
_PATCHED = re.compile(r"^(?:\*\*\* (Add|Update|Delete) File: |\+\+\+ (?:b/)?)(\S+)", re.MULTILINE)
_PATCH_VERBS: dict[str | None, Verb] = {"Add": "write", "Delete": "remove"}
_OPENED = re.compile(
    r"""\b(open|Path|remove|unlink|rmtree|read_csv|glob|listdir)"""
    r"""\((?:r?['"]([^'"\n]{1,200})['"]|(\w{1,40}))"""
    r"""(?:, ?(?:mode=)?['"]([wa])|\)\.(write|unlink))?"""
)
_ASSIGNED = re.compile(r"""\b(\w{1,40}) ?= ?r?['"]([^'"\n]{1,200})['"]""")


class Action(NamedTuple):
    verb: Verb
    path: str
    # The text that the action writes into the file, and the text that it replaces.
    new: str
    old: str
    quote: str


def list_texts(arguments: str) -> list[str]:
    """The texts among a call's arguments, without JSON's escapes."""
    given = parse_object(arguments)
    if given is None:
        return [arguments[:_MOST_CHARS]]
    values = (
        "\n".join(map(str, value)) if isinstance(value, list) else value for value in given.values()
    )
    return [value[:_MOST_CHARS] for value in values if isinstance(value, str)]


def list_actions(tool: str, arguments: str) -> Iterator[Action]:
    given = {k: v for k, v in (parse_object(arguments) or {}).items() if isinstance(v, str)}
    path, new, old = (
        next((given[key][:_MOST_CHARS] for key in keys if key in given), "")
        for keys in (_PATH_KEYS, _NEW_KEYS, _OLD_KEYS)
    )
    name = given.get("command", tool)[:40].lower()
    verb = next((verb for verb, words in _TOOL_VERBS.items() if re.search(words, name)), None)
    if path and verb and " " not in name:
        change = _quote_change(old, new) if old else ""
        yield Action(verb, path, new, old, f"{name} {path}{change}")
        return
    for text in list_texts(arguments):
        if _PATCHED.search(text):
            yield from _read_patch(text)
        else:
            yield from _read_shell(text)
            yield from _read_python(text)


def _quote_change(old: str, new: str) -> str:
    # Words stay whole, since half a secret would not be masked.
    before, after = (textwrap.shorten(text[:_QUOTED_CHARS], 70) for text in (old, new))
    return f": {before} → {after}"


def _read_patch(text: str) -> Iterator[Action]:
    parts = _PATCHED.split(text)
    for n in range(1, len(parts), 3):
        kind, path, body = parts[n : n + 3]
        lines = [line for line in body.splitlines() if not line.startswith("--- ")]
        new, old = ("\n".join(x[1:] for x in lines if x.startswith(sign)) for sign in "+-")
        verb = _PATCH_VERBS.get(kind, "edit" if old else "append")
        yield Action(verb, path, new, old, f"patch {path}{_quote_change(old, new)}")


def _read_python(text: str) -> Iterator[Action]:
    variables = dict(_ASSIGNED.findall(text))
    for found in _OPENED.finditer(text):
        function, path, variable, mode, method = found.groups()
        if not (path := path or variables.get(variable)):
            continue
        verb: Verb = "append" if mode == "a" else "write" if mode or method else "read"
        if function in ("remove", "unlink", "rmtree") or method == "unlink":
            verb = "remove"
        quote = text[found.start() : found.end() + _QUOTED_CHARS].partition("\n")[0]
        yield Action(
            verb,
            path,
            "" if verb == "read" else text,
            "",
            f"{path}: {quote}" if variable else quote,
        )


def _read_shell(text: str) -> Iterator[Action]:
    lines = iter(text.splitlines())
    for line in lines:
        body = []
        if heredoc := _HEREDOC.search(line):
            for inner in lines:
                if inner.strip() == heredoc[1]:
                    break
                body.append(inner)
        words: list[str] = []
        for word in [*_WORD.findall(_HEREDOC.sub("", line)), ";"]:
            if word in (";", "&&", "||", "|"):
                yield from _read_command(words, "\n".join(body), line[:_QUOTED_CHARS].strip())
                words = []
            else:
                words.append(word[1:-1] if word[0] in "'\"" else word)


def _read_command(words: list[str], stdin: str, quote: str) -> Iterator[Action]:
    words = words[1:] if words[:1] in (["sudo"], ["git"]) else words
    end = next((n for n, word in enumerate(words) if word in (">", ">>")), len(words))
    program, given = words[0] if end else "", words[1:end]
    paths = [word for word in given if not word.startswith("-")]
    if end + 1 < len(words):
        new = stdin or "\n".join(paths).replace("\\n", "\n")
        yield Action("write" if words[end] == ">" else "append", words[end + 1], new, "", quote)
    if program in ("rm", "unlink", "truncate", "mv"):
        gone = paths[:-1] if program == "mv" else paths
        yield from (Action("remove", path, "", "", quote) for path in gone)
    elif program in ("sed", "perl") and any(re.match(r"-[a-z]?i|--in-place", w) for w in given):
        yield from (Action("edit", path, paths[0], "", quote) for path in paths[1:])
    elif program in _READERS:
        # The first argument of these programs is a pattern, not a file.
        read = paths[1:] if program in ("grep", "rg", "sed", "awk", "jq") else paths
        read = read[:-1] if program == "cp" else read
        yield from (Action("read", path, "", "", quote) for path in read)
    if "pytest" in words[:4]:
        yield Action("run", "", " ".join(given), "", quote)
    elif program == "stash":
        if paths[:1] not in (["list"], ["show"], ["drop"], ["clear"]):
            yield Action(_STASH_VERBS.get("".join(paths[:1]), "stash"), "", "", "", quote)
    elif program not in _READERS and program not in _IDLE:
        yield Action("run", "", "", "", quote)
    if program in ("tee", "cp", "mv", "touch") and paths:
        yield Action("append" if "-a" in given else "write", paths[-1], stdin, "", quote)
