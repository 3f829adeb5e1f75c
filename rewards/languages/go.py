"""Go, built with the compiler and linker alone, against standard packages that are compiled once."""

import os
import re
from pathlib import Path

from anchordlm import Task
from anchordlm.rewards.languages.common import Toolchain, ask, bare, find
from anchordlm.rewards.sandbox.jobs import SECRET, Commands

TAGS = ("go", "golang")
DEFINITION = re.compile(r"^func (?P<name>\w+)", re.MULTILINE)
_PACKAGES = """
    bufio bytes cmp container/heap container/list crypto/md5 crypto/sha256 encoding/hex encoding/json errors fmt maps
    math math/big math/bits math/cmplx math/rand os reflect regexp runtime slices sort strconv strings sync time unicode
    unicode/utf8
""".split()  # noqa: SIM905
_IMPORTS = re.compile(r"^(?:package \w+|import\s*\([^()]*\)|import .*)", re.MULTILINE)
_SIGNS = (("not equal", "wrong_answer"), ("out of memory", "out_of_memory"), ("cannot allocate", "out_of_memory"))
# All that HumanEval-X uses of testify, which isn't part of Go.
_RUNNER = """
type checker_ struct{}
func (checker_) Equal(expected, actual interface{}, _ ...interface{}) {
    if !reflect.DeepEqual(expected, actual) {
        fmt.Fprintf(os.Stderr, "not equal: expected %#v, got %#v", expected, actual)
        os.Exit(1)
    }
}
"""


def toolchain() -> Toolchain:
    go = find("go", "Go")
    root, tools = ask(go, "env", "GOROOT", "GOTOOLDIR").splitlines()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anchordlm" / "go"
    cache.mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, "GOCACHE": str(cache), "CGO_ENABLED": "0", "GO111MODULE": "off", "GOFLAGS": ""}
    line = "{{if .Export}}packagefile {{.ImportPath}}={{.Export}}{{end}}"
    archives = ask(go, "list", "-e", "-export", "-deps", "-f", line, *_PACKAGES, environment=environment)
    programs = {name: str(Path(tools, name).resolve()) for name in ("compile", "link")}
    return Toolchain(programs, (root, str(Path(tools).resolve()), str(cache)), archives)


def restate(head: str, code: str) -> str:
    return f"{head}\n{code}"


def commands(task: Task, source: str, tools: Toolchain) -> Commands:
    tests = "\n".join((task.harness, *task.tests)).replace("t *testing.T", "").replace("assert.New(t)", "checker_{}")
    calls = "".join(f"{name}(); " for name in re.findall(r"^func (Test\w*)", tests, re.MULTILINE))
    files = {
        "answer.go": _with_imports(re.sub(r"^func main\(", "func answerMain(", source, flags=re.MULTILINE)),
        "tests.go": _with_imports(f'{tests}{_RUNNER}func main() {{ {calls}fmt.Print("{SECRET}") }}'),
        "packages": tools.notes,
    }
    build = (
        (tools.programs["compile"], "-p", "main", "-importcfg", "packages", "-o", "main.a", "answer.go", "tests.go"),
        (tools.programs["link"], "-s", "-w", "-importcfg", "packages", "-o", "main", "main.a"),
    )
    return Commands(tuple(files.items()), build, ("./main",), (("GOMAXPROCS", "2"),), _SIGNS)


def _with_imports(code: str) -> str:
    """Exactly the packages that it uses, since to Go an unused import is an error, and the prompt's may be unused."""
    written = re.findall(r'(?:(\w+) +)?"([\w/.]+)"', " ".join(_IMPORTS.findall(code)).replace("import", ""))
    code = _IMPORTS.sub("", code)
    plain = bare(code)
    known = {path.rpartition("/")[2]: path for path in _PACKAGES}
    imported = {alias or path.rpartition("/")[2]: path for alias, path in written}
    known |= imported
    variables = set(re.findall(r"\b(\w+) := (?!\1\.)", plain))
    used = set(re.findall(r"(?<![\w.])(\w+)\.[A-Z]", plain)) - (variables - imported.keys())
    return "\n".join(
        ["package main", *(f'import {name} "{known[name]}"' for name in sorted(used & known.keys())), code]
    )
