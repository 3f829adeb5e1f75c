"""The start of a process with fake GPUs: `start.py GPUS FILE FUNCTION ARGUMENTS` calls that function of that file."""

import json
import runpy
import sys

import device

gpus, file, function, arguments = sys.argv[1:]
device.install(int(gpus))
runpy.run_path(file)[function](*json.loads(arguments))
