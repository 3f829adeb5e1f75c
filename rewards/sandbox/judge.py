"""The judge: it reads jobs, runs their tests against answers in other processes, and gives verdicts.

It is confined as an answer is, because tests may be model-written too.
"""

import os
import pickle
import resource
import socket
import sys
import warnings
import zlib

from .jobs import RETIRED, Calls, Commands, Job, Statements, Status, Streams, Verdict
from .process import Processes
from .rpc import Lost
from .statements import StatementSuite
from .suites import PASSED, CallSuite, CommandSuite, Outcome, StreamSuite, Suite
from .wire import Channel, dumps, loads

SUITES = {Statements: StatementSuite, Calls: CallSuite, Streams: StreamSuite, Commands: CommandSuite}
MAX_DEATHS = 3  # after this many timeouts and crashes, the tests that are left count as failed
_RETIRE_ABOVE = 256 * 2**20 // (1 if sys.platform == "darwin" else 1024)  # in the units of ru_maxrss


def serve(server: socket.socket, trainer: Channel) -> int:
    processes, folder = Processes(server), os.getcwd()  # noqa: PTH109
    warnings.simplefilter("ignore")
    while True:
        try:
            job = Job.rebuild(*loads(trainer.receive()))
        except EOFError:
            return 0
        processes.cpu_seconds = 0.0
        try:
            suite = SUITES[type(job.suite)](job, processes)
            verdict, retire = judge(suite), suite.leaves_traces
        except SyntaxError as error:  # the answer was compiled before it came, so this is the task's own code
            verdict, retire = Verdict(Status.GRADER_FAULT, f"the tests don't compile: {error}"), False
        except Exception as error:
            verdict, retire = Verdict(Status.GRADER_FAULT, repr(error)), True
        os.chdir(folder)
        processes.clean()
        trainer.send(dumps((verdict.status.value, *verdict[1:])))
        if retire or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _RETIRE_ABOVE:
            return RETIRED


def judge(suite: Suite) -> Verdict:
    """A process that dies fails the test that it was on. A fresh one takes up the rest."""
    outcomes: list[Outcome] = []
    failure, deaths = None, 0
    while len(outcomes) < suite.count and deaths < MAX_DEATHS and (suite.job.every or failure is None):
        try:
            for outcome in suite.run(len(outcomes)):
                outcomes.append(outcome)
                if outcome != PASSED and not suite.job.every:
                    break
            if suite.processes.running and (broke := suite.processes.end(kill=True).broke):
                outcomes[-1] = broke
            deaths += outcomes[-1][0] is Status.TIMEOUT
        except Lost:
            outcomes.append(suite.processes.end(kill=False).cause)
            deaths += 1
        if outcomes[-1][0] is Status.GRADER_FAULT:
            return Verdict(*outcomes[-1])
        if failure is None and outcomes.count(PASSED) < len(outcomes):
            failure = next(index for index, outcome in enumerate(outcomes) if outcome != PASSED)
        suite.processes.clean()
    share, seconds = outcomes.count(PASSED) / suite.count, suite.processes.cpu_seconds
    if failure is None:
        outputs = zlib.compress(pickle.dumps(suite.recorded), 1) if suite.recorded else None
        return Verdict(Status.PASSED, "", share, seconds, outputs)
    status, message = outcomes[failure]
    return Verdict(status, ": ".join(filter(None, (suite.name(failure), message))), share, seconds)
