"""The templates that pages and notebook displays share. Every value is masked and escaped."""

from functools import cache
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from rlgroup_frames._checks import CHECKS
from rlgroup_frames._queries.turns import lines_of
from rlgroup_frames._report import lead_lines, sentences
from rlgroup_frames._report.marking import mark_text
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._words import clipped, shown, spelled_out

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, **values: Any) -> str:
    return environment().get_template(f"{template}.html").render(values)


def call_macro(template: str, macro: str, *arguments: object) -> Markup:
    return Markup(getattr(environment().get_template(f"{template}.html").module, macro)(*arguments))


def _coded(text: str) -> Markup:
    """Our own sentences, with `code` set as such."""
    parts = enumerate(mask_secrets(text).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in parts)


def _mask_value(value: object) -> object:
    """Markup is made of values that have been masked already."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return mask_secrets(str(value)) if is_text else value


@cache
def environment() -> "Environment":
    """The shared macros, with their filters. Other pages make an `overlay` of it."""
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
        "shown": shown,
        "coded": _coded,
        "marked": mark_text,
        "clip": lambda text, most: spelled_out(clipped(text or "", most)),
    }
    environment.globals |= {"sentences": sentences, "lead_lines": lead_lines, "CHECKS": CHECKS}
    environment.globals["lines_of"] = lines_of
    return environment
