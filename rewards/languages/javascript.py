"""JavaScript, run with Node. The answer and the tests each have their own globals, and results cross as copies."""

import json
import re

from anchordlm import Task
from anchordlm.rewards.languages.common import Toolchain, ask, bare, find
from anchordlm.rewards.sandbox.isolation import existing
from anchordlm.rewards.sandbox.jobs import SECRET, Commands

TAGS = ("javascript", "js", "node")
DEFINITION = re.compile(
    r"^(?:const|let|var|function) +(?P<name>[\w$]+) *(?:\(|= *(?:\(|function|\w+ *=>))", re.MULTILINE
)
_SIGNS = (("AssertionError", "wrong_answer"), ("SyntaxError", "syntax_error"), ("out of memory", "out_of_memory"))
# console.assert only prints, and Node then exits with 0. Here it counts.
_RUNNER = """(() => {
const fs = require("fs"), vm = require("vm"), write = fs.writeSync, copy = structuredClone, exit = process.exit;
const [answer, tests, names] = %s;
fs.unlinkSync(__filename);
const quiet = () => new Proxy({}, {get: () => () => {}});
let failures = 0;
try {
  const theirs = vm.createContext({require: name => require(name), module: {}, exports: {}, console: quiet(), Buffer});
  vm.runInContext(answer, theirs);
  const ours = {require, console: {log() {}, assert: truth => { if (!truth) failures++; }}};
  for (const name of names) ours[name] = (...given) => copy(vm.runInContext(name, theirs)(...given));
  vm.runInNewContext(tests, ours);
  if (failures) write(2, `AssertionError: ${failures} failed`); else write(1, "%s");
} catch (error) { write(2, String(error)); }
exit();
})()"""


def toolchain() -> Toolchain:
    node = ask(find("node", "JavaScript"), "-p", "process.execPath")
    folders = [node, node.removesuffix("bin/node") + "lib", "/usr/share/nodejs", "/etc/ssl/openssl.cnf"]
    return Toolchain({"node": node}, tuple(existing(folders)))


def restate(head: str, code: str) -> str:
    return f"{head}\n{code}"


def commands(task: Task, source: str, tools: Toolchain) -> Commands:
    tests = "\n".join((task.harness, *task.tests))
    names = sorted({match["name"] for match in DEFINITION.finditer(bare(task.starter or task.reference or source))})
    text = _RUNNER % (json.dumps([source, tests, names]), SECRET)
    run = (tools.programs["node"], f"--max-old-space-size={task.memory_mb // 2}", "main.js")
    return Commands((("main.js", text),), (), run, (("OPENSSL_CONF", "/dev/null"),), _SIGNS)
