"""The sandbox, where model-written code runs. The design is our own.

**Judging.** Each answer runs in a fresh confined process, with up to 32 at a time. A Python test runs in another
confined process, called the judge, and calls the answer's functions across a socket. The test passes only if it runs
to its end, so an answer gains nothing by exiting early or printing "passed". In the other languages the tests share
the answer's process, and pass only if their last line prints a random secret. Equal answers are run only once.

**What a test sees.** Values of built-in types are copied between the answer and the test. So are the containers of
`collections`, decimals, fractions, dates, paths and NumPy arrays. The two copies of a list, dict, set or array are kept
in sync, so changes in place work. Any other object arrives as a proxy, which forwards attributes, calls and operators
but never equals a plain value. A test can catch the answer's exceptions as usual.

Tests can pass functions, capture printing, call `random.seed` for both sides, and share a scratch folder with the
answer. Their environment variables, their working folder, and patches such as `mock.patch("time.sleep")` reach the
answer. Each call is a round trip between two processes, so very many calls are slow.

A test sees the answer's names as in plain Python. An answer can't cheat by redefining a built-in, such as `abs`, or a
standard module. If it redefines one, the tests must also pass with the real one, unless the task asked for a function
of that name. If the prompt supplies a helper that the tests call, an answer can't replace it, unless the reference does
so too.

**pytest and doctest.** A test that begins with `>>>` is run by doctest, where `...` stands for any text. A test file is
run by pytest itself, from memory, so an answer can't read or change it. The answer is the module `solution`. anyio,
pytest-asyncio and pytest-mock are loaded if they are installed and the tests use them. Every collected test must reach
the end of its teardown, and at least one must pass. Skipped tests and expected failures count neither way. However, a
conditional `pytest.skip()` after a call to the answer is a failure, because the answer could have triggered it. Use
`skipif` instead.
"""

# Each CPU core gets a server, which starts on first use and stops with the main process.
#
#   main process --job--> judge --calls--> answer    The judge holds the tests, and the answer never sees them.
#                           \--> server --fork--/    The server forks both and enforces the limits. It sees no job.
#
# A server can also import a slow module of this package once, and call one of its functions in each fresh process.
# reasoning-gym's scorers run in this way.
#
# The files, by the process that runs them:
#
#   main process        pool, isolation
#   server              server, confinement
#   answer              answer, tracing, gym
#   judge               judge, suite, statements, bridge, runners, observing
#   judge and answer    rpc, values, sharing
#   all                 protocol
#
# An answer inherits whatever the server has imported, and each import slows every fork. So the server's and the
# answer's files import little, and none of the judge's. The server loads this package without the rest of anchordlm,
# so imports within it are relative.
