"""URLs of logs, and the credentials in them.

Credentials are removed from a URL as soon as the user gives it. The rest of the package sees only
the public form, so nothing that it stores or prints can hold them.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from rlgroup_frames._errors import RlgroupError

WEB = ("http", "https")
_URL = re.compile(r"[a-z][a-z0-9+]+(::[a-z0-9]+)*://", re.IGNORECASE)
# A password may hold / and @, but in `host:8080/a@b` the colon is followed by a port.
_LOGIN = re.compile(r"(?:[^/:]*:(?!\d+/)[^@]*@)?(?:[^/]*@)?")
# In these schemes, `container@account` is the location and not a login.
_AZURE = ("abfs", "abfss", "az")


@dataclass
class Secrets:
    # `user:password@`, by the URL's scheme and host.
    logins: dict[str, str] = field(default_factory=dict, repr=False)
    # `?signature=...`, by public URL.
    queries: dict[str, str] = field(default_factory=dict, repr=False)

    def adopt(self, other: "Secrets") -> None:
        self.logins |= other.logins
        self.queries |= other.queries


# The credentials that this process has been given.
SECRETS = Secrets()


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def get_scheme(url: str) -> str:
    return url.partition("://")[0]


def get_origin(url: str) -> str:
    return "/".join(url.split("/")[:3])


def strip_credentials(given: str | os.PathLike[str]) -> str:
    """A path as it is, or a URL without its credentials, which are kept in `SECRETS`.

    >>> strip_credentials("sftp://me:se/cr@t@host/logs/"), strip_credentials("https://host/1.jsonl?signature=x")
    ('sftp://host/logs', 'https://host/1.jsonl')
    """
    path = os.fspath(given)
    if not is_url(path):
        return path
    scheme, _, rest = path.partition("://")
    scheme = scheme.lower()
    if scheme in ("file", "local"):
        return rest
    if "::" in scheme or re.search(r"::\w+://", rest):
        raise RlgroupError("A chain of URLs, joined by ::, cannot be read. Give only the last.")
    found = _LOGIN.match(rest)
    login = found[0] if found and (scheme not in _AZURE or ":" in found[0]) else ""
    place, query = rest.removeprefix(login), ""
    # Outside HTTP, a ? with no = after it is part of a glob.
    if mark := re.search(r"\?.*" if scheme in WEB else r"\?[^/]*=.*", place):
        place, query = place[: mark.start()], mark[0]
    url = f"{scheme}://{place.rstrip('/')}"
    if not place or place.startswith("/"):
        raise RlgroupError(f"{url} names no bucket or host.")
    if query and scheme not in WEB:
        raise RlgroupError(f"{url} is followed by a query, which only an https:// URL may have.")
    if login:
        SECRETS.logins[get_origin(url)] = login
    if query:
        SECRETS.queries[url] = query
    return url


def strip_all_credentials(given: list[str | os.PathLike[str]]) -> list[str]:
    """The public form of each path. Two URLs may not differ only in their queries."""
    paths, queries = [], dict[str, str | None]()
    for path in map(strip_credentials, given):
        query = SECRETS.queries.get(path)
        if queries.setdefault(path, query) != query:
            raise RlgroupError(f"{path} is given with two queries. Download the files first.")
        paths.append(path)
    return paths


def to_local_path(out: str | os.PathLike[str]) -> Path:
    """Refuse a URL as an output path. After passing through `Path`, a URL has only one slash."""
    if url := re.match(r"([a-z][a-z0-9+]+):/", os.fspath(out), re.IGNORECASE):
        raise RlgroupError(
            f"Cannot write to a URL ({url[1]}://). Give a local path, and copy the result later."
        )
    return Path(out)
