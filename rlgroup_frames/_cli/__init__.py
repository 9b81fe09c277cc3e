"""The `rlgroup` command. Commands import the library only when they run, to keep --help quick."""

import gc
import logging
import os
import shlex
import signal
import sys
import traceback

import click

from rlgroup_frames._cli import asking, auditing, exploring, live, tokens, viewing
from rlgroup_frames._errors import RlgroupError, Unanswered
from rlgroup_frames._version import __version__
from rlgroup_frames._words import printable

_COMMANDS = [
    *(auditing.audit, auditing.explain, auditing.repro, auditing.rescore),
    *(exploring.sql, exploring.show, exploring.whatif, exploring.prompts, exploring.compare),
    *(exploring.behaviors, exploring.factors, exploring.changes),
    asking.ask,
    tokens.tokens,
    viewing.view,
    *(live.watch, live.pull, live.hook),
]
_HOW_TO_READ = ["--column", "--format", "--group-by", "--reward-weights"]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rlgroup")
def cli() -> None:
    """Show what a GRPO-style trainer really learned from, given its rollout logs.

    Start with: rlgroup audit LOGS --out DIR
    """


class _Notices(logging.Handler):
    """Prints each notice once, on standard error, where it cannot spoil JSON."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            click.echo(printable(text), err=True)


def main() -> None:
    """Exit with 0, with 1 for findings, with 2 when the work could not be done, or with 130."""
    # A scheduler's request to stop ends the workers and frees the store, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # parsing makes many objects and no cycles
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    notices = logging.getLogger("rlgroup_frames.settings")
    notices.setLevel(logging.INFO)
    notices.handlers = [_Notices()]
    try:
        status = cli(prog_name="rlgroup", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        status = 2
    except (click.Abort, KeyboardInterrupt):
        status = _failure("Interrupted.", 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 2
    except RlgroupError as error:
        message = str(_with_typed_options(error))
        status = _failure(f"Error: {message}{_where_options_go(message)}")
    except OSError as error:
        status = _failure(f"Error: {error.filename or 'a file'}: {error.strerror or error}.")
    except SystemExit:
        raise
    except BaseException:
        # Python's own status for this would be 1, which here means findings.
        status = _failure(f"{traceback.format_exc()}This is a fault in rlgroup. Please report it.")
    gc.freeze()  # spares a full collection on the way out
    sys.exit(status or 0)


def _with_typed_options(error: RlgroupError) -> RlgroupError:
    """The command that answers a question keeps all that the user typed."""
    if isinstance(error, Unanswered) and sys.argv[1:2] == ["audit"] and "--" not in sys.argv:
        return Unanswered(error.question, shlex.join(sys.argv[2:]), error.flags)
    return error


def _where_options_go(message: str) -> str:
    """Every command reads logs, but only some take the options that say how."""
    command = cli.commands.get(next(iter(sys.argv[1:]), ""))
    own = {flag for parameter in command.params for flag in parameter.opts} if command else set()
    lacked = [flag for flag in _HOW_TO_READ if flag in message and flag not in own]
    if not lacked:
        return ""
    return f"\n{lacked[0]} is an option of `rlgroup audit LOGS --out DIR`. Then give DIR here."


def _failure(message: str, status: int = 2) -> int:
    click.echo(printable(message), err=True)
    return status
