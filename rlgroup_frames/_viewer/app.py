"""The viewer's routes, access control and security headers."""

import hmac
import tempfile
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import duckdb
from flask import Flask, Response, abort, g, request, send_file
from jinja2 import ChoiceLoader, PackageLoader
from werkzeug.exceptions import HTTPException

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.values import as_json
from rlgroup_frames._queries.browsing.filters import Filter
from rlgroup_frames._queries.browsing.listing import export_matches
from rlgroup_frames._report import html
from rlgroup_frames._viewer import addresses, details, overview, search, tables
from rlgroup_frames._viewer.site import Site
from rlgroup_frames._words import format_share

# Any port is accepted, since an SSH tunnel may forward the viewer to another one.
_HOSTS = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src data:; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# Each function takes the site and the address's parameters, and returns a template and its values.
_PAGES: dict[str, Callable[..., tuple[str, dict[str, Any]]]] = {
    "/": overview.show_runs,
    "/rollouts": search.show_rollouts,
    "/rollout/<name>": details.show_rollout,
    "/group/<name>": details.show_group,
    "/prompt": details.show_prompt,
    "/tools": tables.show_tools,
    "/behaviors": tables.show_behaviors,
    "/factors": tables.show_factors,
}


def make_app(find_site: Callable[[], Site], token: str, port: int) -> Flask:
    app = Flask(__name__, static_folder=None)
    shared = html.load_environment()
    assert shared.loader
    pages = shared.overlay(loader=ChoiceLoader([PackageLoader(__package__), shared.loader]))
    for name in pages.list_templates(["html"]):
        pages.get_template(name)  # so that no request waits for it to compile
    # Browsers share cookies between ports, so each viewer needs a name of its own.
    cookie = f"rlgroup-{port}"

    def render(template: str, **values: Any) -> str:
        page = pages.get_template(f"{template}.html")
        return page.render(
            values, to=addresses, percent=format_share, to_json=as_json, path=request.path
        )

    def is_token(text: str) -> bool:
        return hmac.compare_digest(text.encode(), token.encode())

    def read_parameters() -> dict[str, str]:
        return {name: text for name, text in request.args.items() if name != "token" and text}

    @app.before_request
    def admit() -> None:
        if request.host.partition(":")[0] not in _HOSTS:
            abort(403, "The viewer answers only under the names 127.0.0.1 and localhost.")
        g.has_token = is_token(request.args.get("token", ""))
        is_public = request.endpoint in ("send_style", "send_script")
        if not (is_public or g.has_token or is_token(request.cookies.get(cookie, ""))):
            abort(403, "First open the address that `rlgroup view` printed. Then reload this page.")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if g.get("has_token"):
            response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        return response

    def send_page(**parts: str) -> str:
        assert request.url_rule
        site = find_site()
        template, values = _PAGES[request.url_rule.rule](site, read_parameters(), **parts)
        return render(template, site=site, **values)

    for rule in _PAGES:
        app.add_url_rule(rule, view_func=send_page)

    @app.get("/rollouts.parquet")
    def send_rollouts() -> Response:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the response closes it)
        try:
            export_matches(find_site().snapshot, Filter.parse(read_parameters()), file)
        except BaseException:
            file.close()
            raise
        file.seek(0)
        return send_file(file, as_attachment=True, download_name="rollouts.parquet")

    @app.get("/viewer.css")
    def send_style() -> Response:
        sheets = (pages.get_template(name).render() for name in ("style.css", "viewer.css"))
        return Response("\n".join(sheets), mimetype="text/css")

    @app.get("/viewer.js")
    def send_script() -> Response:
        script = files(__package__).joinpath("templates/viewer.js").read_bytes()
        return Response(script, mimetype="text/javascript")

    @app.errorhandler(HTTPException)
    def explain_refusal(error: HTTPException) -> tuple[str, int]:
        page = render("problem", site=None, title=error.name, message=error.description)
        return page, error.code or 500

    @app.errorhandler(RlgroupError)
    @app.errorhandler(duckdb.Error)
    def explain_failure(error: Exception) -> tuple[str, int]:
        page = render("problem", site=None, title="This cannot be shown", message=str(error))
        return page, 400 if isinstance(error, RlgroupError) else 500

    return app
