# TEMPORARY: tests/report/conftest.py should run scripts/benchmarks/made_up_run.py. Then delete this file.
import runpy
from pathlib import Path

globals().update(runpy.run_path(str(Path(__file__).parent / "benchmarks/made_up_run.py")))
