"""The `lm_eval` command with our model registered, for releases of lm-eval that read no entry points."""

import sys
from importlib.util import find_spec

from anchordlm.utils.errors import InputError
from anchordlm.utils.process import collector_paused, set_up_process


def main() -> None:
    set_up_process()
    try:
        if not find_spec("lm_eval"):
            raise InputError("This needs lm-evaluation-harness. Install anchordlm's extra `lm-eval`.")
        with collector_paused():
            from lm_eval.__main__ import cli_evaluate

            import anchordlm.harness.model  # noqa: F401  (registers it)

        cli_evaluate()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
