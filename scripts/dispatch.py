"""The command line of scripts/benchmark and scripts/check_against.

Each suite or check is a module with `add_arguments(parser)` and `run(options)`, which may return an exit status. Its
docstring is its help. Only the chosen module is imported, so a suite that doesn't need torch is measured without it.
"""

import argparse
import ast
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple


class Command(NamedTuple):
    purpose: str
    metavar: str
    package: str
    modules: Sequence[str]


COMMANDS = {
    "benchmark": Command(
        "Measure the figures in docs/.",
        "SUITE",
        "benchmarks",
        [
            *("sampler", "groups", "menus", "gemma", "accuracy"),
            *("recipe", "finetune", "estimators", "ancoder"),
            *("grading", "soak", "fuzz"),
            *("interfaces", "busy", "report", "statistics"),
        ],
    ),
    "check_against": Command("Compare our verdicts with a peer's.", "PEER", "peers", ["evalplus", "python"]),
}


def parse(name: str, arguments: Sequence[str]) -> argparse.Namespace:
    """Return the options of the module that the first argument names. Their `run` is that module's."""
    command, as_written = COMMANDS[name], argparse.RawDescriptionHelpFormatter
    listing = "\n".join(f"  {module:<12}{_summary(command.package, module)}" for module in command.modules)
    chooser = argparse.ArgumentParser(
        f"scripts/{name}",
        usage=f"%(prog)s {command.metavar} [options]",
        description=f"{command.purpose}\n\n{listing}",
        formatter_class=as_written,
    )
    chooser.add_argument("module", choices=command.modules, metavar=command.metavar, help="each has its own --help")
    chosen = chooser.parse_args(arguments[:1]).module
    module = import_module(f"{command.package}.{chosen}")
    parser = argparse.ArgumentParser(f"scripts/{name} {chosen}", description=module.__doc__, formatter_class=as_written)
    parser.set_defaults(run=module.run)
    module.add_arguments(parser)
    return parser.parse_intermixed_args(arguments[1:])


def _summary(package: str, module: str) -> str:
    source = (Path(__file__).parent / package / f"{module}.py").read_text(encoding="utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def main(name: str, arguments: Sequence[str]) -> int:
    # Imported here because a suite's child processes import this file too, and those that time a peer must stay small.
    from anchordlm import InputError

    options = parse(name, arguments)
    try:
        return options.run(options) or 0
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
