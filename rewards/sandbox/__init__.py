"""The sandbox, where model-written code runs. The design is our own.

    main process --job--> judge --calls--> answer    The judge holds the tests, and the answer never sees them.
                            \\--> server --fork--/    The server forks both and enforces the limits. It sees no job.

**Judging.** Each CPU core, up to 32, gets a server, which starts on first use and stops with the main process. The
server forks one judge, and a fresh process for each answer. The judge is confined as an answer is. A Python test runs
in the judge and calls the answer's functions across a socket. It passes only by finishing there, so an exit code or
printed text counts for nothing. In the other languages the tests share the answer's process, and pass only if their
last line prints a random secret. Verdicts are remembered, so equal answers run once.

**What a test sees.** Built-in data reaches a test as a copy. So do the containers of `collections`, decimals,
fractions, dates, paths and NumPy arrays. A list, dict, set or array that has crossed behaves as one object, so each
side sees the other's changes. Any other object arrives as a stand-in, which forwards attributes, calls and operators
but never equals a plain value. An exception arrives as one that the same `except` clause catches.

Tests can pass functions, capture printing, call `random.seed` for both sides, and share a scratch folder with the
answer. Their environment variables, their working folder, and patches such as `mock.patch("time.sleep")` reach the
answer. Each call is a round trip between two processes, so very many calls are slow.

A test sees the answer's names as in plain Python. If an answer replaces a built-in or a standard module that the task
didn't ask for, it must also pass with the real one. A helper from the task's starter is always the starter's own,
unless the reference changes it.

**pytest and doctest.** A test that begins with `>>>` is run by doctest, where `...` stands for any text. A test file is
run by pytest itself, from memory, so an answer can't read or change it. The answer is the module `solution`. anyio,
pytest-asyncio and pytest-mock are loaded if they are installed and the tests use them. Every collected test must reach
the end of its teardown, and at least one must pass. Skipped tests and expected failures count neither way. An answer
must not be able to cause a skip, so a conditional skip fails once the test has used the answer. Use `skipif` for that.

**Libraries that evaluate a reply.** A server can import a slow module of this package once, and call one of its
functions in each fresh process. reasoning-gym's scorers run in this way.

The files, by the process that runs them:

    main process        pool, isolation
    server              server, confinement
    answer              answer, tracing, gym
    judge               judge, suite, statements, bridge, runners, observing
    judge and answer    rpc, values, sharing
    all                 protocol

An answer inherits whatever the server has imported, and each import slows every fork. So the server's and the answer's
files import little, and none of the judge's. The server loads this package without the rest of anchordlm, so imports
within it are relative.
"""
