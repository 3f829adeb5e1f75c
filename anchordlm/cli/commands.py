"""The list of commands. Each parses its arguments, calls a workflow and prints the result.

Imports wait inside each command until its arguments are checked, so that `--help` and a typo don't wait for torch. A
command's docstring is its `--help`, up to any form feed. The reference shows the part after that too.
"""

import typer

from anchordlm.cli import recipe_commands, tool_commands

app = typer.Typer(
    help="""Steer frozen diffusion language models with learned anchors.

    Results go to standard output, and progress to standard error. The exit status is 2 for bad input, 130 after Ctrl-C
    and 143 after SIGTERM. Each command's help says when it is 1.
    """,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    recipe_commands.init,
    recipe_commands.recipes,
    recipe_commands.quickstart,
    recipe_commands.train,
    recipe_commands.check,
    recipe_commands.pilot,
    tool_commands.generate,
    tool_commands.revise,
    tool_commands.export,
    recipe_commands.compare,
    recipe_commands.report,
    tool_commands.score,
    recipe_commands.train_backbone,
    recipe_commands.measure,
    tool_commands.verify,
    tool_commands.anchortree,
):
    app.command()(command)

probes = typer.Typer(help="Analyse a frozen backbone.", no_args_is_help=True, rich_markup_mode=None)
probes.command()(tool_commands.ancestry)
app.add_typer(probes, name="probe")
