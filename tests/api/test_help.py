"""The help of the command line, and the docstrings of the public API."""

import inspect
import re
import shlex

import click
import pytest
from logs import rlgroup

import rlgroup_frames as rf
from rlgroup_frames._cli import cli
from tools.generate import document_commands


def test_each_command_is_listed_with_its_whole_summary_on_one_line():
    lines = [line.split(maxsplit=1) for line in rlgroup("--help").out.splitlines()]
    for name, command in cli.commands.items():
        assert [name, command.help.splitlines()[0]] in lines


@pytest.mark.parametrize("name", cli.commands)
def test_help_lists_each_option_once_and_ends_with_examples_that_parse(name):
    command = cli.commands[name]
    options, examples = re.split(r"Examples?:\n", rlgroup(name, "--help").out)
    flags = [option.opts[0] for option in command.params if isinstance(option, click.Option)]
    assert sorted(re.findall(r"(?m)^  (--[\w-]+)", options)) == sorted(flags)
    for example in examples.replace("\\\n", "").splitlines():
        program, called, *arguments = shlex.split(example.partition(" > ")[0])
        assert (program, called) == ("rlgroup", name)
        command.make_context(name, arguments)


def test_generated_help_does_not_depend_on_what_ran_before(monkeypatch):
    def forget_help_options():
        for command in (cli, *cli.commands.values()):
            monkeypatch.setattr(command, "_help_option", None)

    forget_help_options()
    fresh = document_commands()
    forget_help_options()
    rlgroup("audit", "--help")
    assert document_commands() == fresh


def test_public_functions_document_their_arguments_result_and_an_example():
    members = [getattr(rf, name) for name in rf.__all__]
    members += [member for cls in (rf.Run, rf.Audit) for _, member in inspect.getmembers(cls)]
    for function in filter(inspect.isfunction, members):
        if "._api." in function.__module__ and not function.__name__.startswith("_"):
            text = inspect.getdoc(function)
            names = set(inspect.signature(function).parameters) - {"self"}
            assert names <= set(re.findall(r"(?m)^    \**(\w+): ", text)), function
            assert re.search(r"(?ms)^(Returns|Yields):.*^>>> ", text), function
