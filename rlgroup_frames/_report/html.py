"""The templates that pages and notebook displays share. Every value is masked and escaped."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from rlgroup_frames._checks import CHECKS
from rlgroup_frames._queries.turns import list_lines
from rlgroup_frames._report import lead_lines, sentences
from rlgroup_frames._report.marking import mark_text
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._words import escape_controls, format_cell, shorten

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, **values: Any) -> str:
    return load_environment().get_template(f"{template}.html").render(values)


def call_macro(template: str, macro: str, *arguments: object) -> Markup:
    return Markup(
        getattr(load_environment().get_template(f"{template}.html").module, macro)(*arguments)
    )


def _format_code(text: str) -> Markup:
    """Mask and escape a sentence, and set what is in backticks as code.

    Log text is quoted in double quotes, and keeps its backticks.

    >>> print(_format_code('`a` is "`<b>`"'))
    <code>a</code> is &#34;`&lt;b&gt;`&#34;
    """
    parts = re.split(r'(`[^`]+`|"[^"]*")', mask_secrets(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part[1:-1]) if n % 2 and part[0] == "`" else part
        for n, part in enumerate(parts)
    )


def _mask_value(value: object) -> object:
    """Mask a value that a template prints. `Markup` has been masked already."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return mask_secrets(str(value)) if is_text else value


@cache
def load_environment() -> "Environment":
    """The templates and their filters. The viewer adds its own through an `overlay`."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("rlgroup_frames._report"),
        autoescape=True,
        finalize=_mask_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "shown": format_cell,
        "coded": _format_code,
        "marked": mark_text,
        "clip": lambda text, most: escape_controls(shorten(text or "", most)),
    }
    environment.globals |= {"sentences": sentences, "lead_lines": lead_lines, "CHECKS": CHECKS}
    environment.globals["list_lines"] = list_lines
    return environment
