"""The `rlgroup` command. Commands import the library only when they run, to keep --help quick."""

import gc
import logging
import os
import shlex
import signal
import sys
import traceback

import click

from rlgroup_frames._cli import asking, auditing, exploring, layout, live, tokens, viewing
from rlgroup_frames._errors import RlgroupError, Unanswered
from rlgroup_frames._version import __version__
from rlgroup_frames._words import make_printable

_TASKS = {
    "Audit a run": [auditing.audit, auditing.explain, auditing.repro],
    "Look into a result": [
        viewing.view,
        exploring.show,
        exploring.behaviors,
        exploring.factors,
        exploring.changes,
        tokens.tokens,
        asking.ask,
        exploring.compare,
        exploring.sql,
    ],
    "Plan the next run": [auditing.rescore, exploring.whatif, exploring.prompts],
    "Follow a live run": [live.watch, live.pull, live.hook],
}
_HOW_TO_READ = ["--column", "--format", "--group-by", "--reward-weights"]


@click.group(
    cls=layout.Tasks,
    tasks=_TASKS,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="rlgroup")
def cli() -> None:
    """Audit the rollout logs of a GRPO-style training run.

    Start with: rlgroup audit LOGS --out DIR

    That writes the parsed logs and the results to DIR, which is called a store. The other commands
    take this DIR. Most also accept the logs directly. For a command's options and examples, run
    `rlgroup COMMAND --help`.
    """


class _Notices(logging.Handler):
    """Prints each notice once, to standard error, so that --json output stays valid."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            click.echo(make_printable(text), err=True)


def main() -> None:
    """Run the command. Exit with 0, 1 for findings, 2 for an error, or 130 if interrupted."""
    # Treat SIGTERM like Ctrl-C, which stops the workers and unlocks the store.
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
        status = _report_failure("Interrupted.", 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 2
    except RlgroupError as error:
        message = str(_add_typed_options(error))
        status = _report_failure(f"Error: {message}{_hint_at_audit(message)}")
    except OSError as error:
        status = _report_failure(f"Error: {error.filename or 'a file'}: {error.strerror or error}.")
    except SystemExit:
        raise
    except BaseException:
        # Python's own status for this would be 1, which here means findings.
        message = f"{traceback.format_exc()}This is a bug in rlgroup. Please report it."
        status = _report_failure(message)
    gc.freeze()  # skips a full garbage collection at exit
    sys.exit(status or 0)


def _add_typed_options(error: RlgroupError) -> RlgroupError:
    """Include the options that the user typed in the command that an error suggests."""
    if isinstance(error, Unanswered) and sys.argv[1:2] == ["audit"] and "--" not in sys.argv:
        return Unanswered(error.question, shlex.join(sys.argv[2:]), error.flags)
    return error


def _hint_at_audit(message: str) -> str:
    """Point to `audit` if the message advises an option that this command does not have."""
    command = cli.commands.get(next(iter(sys.argv[1:]), ""))
    own = {flag for parameter in command.params for flag in parameter.opts} if command else set()
    lacked = [flag for flag in _HOW_TO_READ if flag in message and flag not in own]
    if not lacked:
        return ""
    return f"\n{lacked[0]} is an option of `rlgroup audit LOGS --out DIR`. Then give DIR here."


def _report_failure(message: str, status: int = 2) -> int:
    click.echo(make_printable(message), err=True)
    return status
