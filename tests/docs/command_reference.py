"""Generates the option tables of docs/commands.md from the command-line parser."""

import re

import typer.main

from rcnn_cli.main import app

RCNN = typer.main.get_command(app)


def _escape_markdown(help_text):
    """Convert plain `help_text` to Markdown, with options and URL schemes as code."""
    text = re.sub(r"(?<![\w-])(--[\w-]+|\w+://(?:\w+)?)", r"`\1`", " ".join(help_text.split()))
    return re.sub(r"[|*<]", r"\\\g<0>", text)


def _format_name(parameter):
    if parameter.param_type_name == "argument":
        return (parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs < 0)).replace(
            "|", r"\|"
        )
    names = " / ".join(parameter.opts + parameter.secondary_opts)
    return f"{names} {parameter.metavar or ''}".strip().replace("|", r"\|")


def _format_default(parameter):
    if parameter.required:
        return "required"
    if parameter.secondary_opts:
        return f"`{(parameter.opts if parameter.default else parameter.secondary_opts)[0]}`"
    return "" if parameter.default in (None, "") or parameter.default is False else f"`{parameter.default}`"


def _format_meaning(parameter):
    # Older releases of Typer keep the limits on the parameter's type.
    limits = getattr(parameter, "type", parameter)
    low, high = getattr(limits, "min", None), getattr(limits, "max", None)
    sentences = [_escape_markdown(parameter.help or "")]
    if low is not None:
        sentences.append(f"At least {low:,}." if high is None else f"From {low:,} to {high:,}.")
    if parameter.envvar:
        sentences.append(f"Also `{parameter.envvar}`.")
    return " ".join(sentences).strip()


def _format_command(name, command):
    arguments = [
        _format_name(parameter) for parameter in command.params if parameter.param_type_name == "argument"
    ]
    rows = [
        f"| `{_format_name(parameter)}` | {_format_default(parameter)} | {_format_meaning(parameter)} |"
        for parameter in command.params
    ]
    usage = " ".join(["rcnn", name, *arguments, "[OPTIONS]"])
    table = "\n".join(["| Argument or option | Default | Meaning |", "|---|---|---|", *rows])
    return f"\n## `rcnn {name}`\n\n{_escape_markdown(command.help)}\n\n    {usage}\n\n{table}\n"


def generate_command_reference():
    return "".join(_format_command(name, command) for name, command in sorted(RCNN.commands.items()))
