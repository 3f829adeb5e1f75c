"""The sandbox, where model-written code runs. docs/sandbox.md says how it works and what it doesn't protect against.

    main process --job--> judge --calls--> answer    The judge holds the tests, and the answer never sees them.
                            \\--> server --fork--/    The server forks both and enforces the limits. It sees no job.

The files, by the process that runs them:

    main process        pool, isolation
    server              server, confinement
    answer              answer, tracing
    judge               judge, suite, statements, bridge, runners, observing
    judge and answer    rpc, values, sharing
    all                 protocol

An answer inherits whatever the server has imported, and each import slows every fork. So the server's and the answer's
files import little, and none of the judge's. The server loads this package without the rest of anchordlm, so imports
within it are relative.
"""
