"""Where model-written code runs. docs/sandbox.md says how it works, and what it does not protect against.

    trainer --job--> judge --calls--> answer      The judge holds the tests, and the answer never sees them.
                       \\--> server --fork--/      The server forks both and enforces the limits. It sees no job.

The server loads this package by itself, without the rest of anchordlm, so imports within it are relative.
"""
