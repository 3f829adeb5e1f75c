"""The start of a process that the `python` fixture forks: it becomes what `python ARGUMENTS` would have been."""

import atexit
import gc
import os
import runpy
import signal
import sys
from pathlib import Path

import torch

from anchordlm.report import drawing


def main(arguments, cwd, environment, stdout, stderr):
    gc.freeze()  # a collection would copy every page that the fork shares
    drawing._render = lambda *_: ("", "<svg></svg>")  # as in conftest.py
    if "RANK" in environment:
        torch.set_num_threads(1)  # as under torchrun
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # tests that run in the background inherit it ignored
    for path, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


if __name__ == "__forked__":
    main(*globals()["job"])
