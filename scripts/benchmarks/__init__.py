"""The suites of scripts/benchmark, a module each. scripts/dispatch.py lists them."""
