"""For each language besides Python: how its definitions are spelled, where its tools are, and how a test is built.

Here an answer shares a process with its tests. It passes only if their last line prints a secret, and its results are
converted to the declared types before they are compared.
"""

import json
import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

from anchordlm.core.task import Task
from anchordlm.rewards.sandbox.isolation import existing_paths
from anchordlm.rewards.sandbox.protocol import SECRET, Commands
from anchordlm.utils.errors import InputError

_COMMENT_OR_STRING = r"//[^\n]*|/\*.*?(?:\*/|\Z)|\"(?:\\.|[^\"\\\n])*+\"?|`[^`]*`|'(?:\\.|[^'\\\n])%s'"


class Toolchain(NamedTuple):
    programs: dict[str, str]  # by name, the real path
    folders: tuple[str, ...]  # what its processes may read
    import_config: str = ""  # for Go, where each standard package's archive is


def blank_comments_and_strings(code: str, long_quotes: bool = False) -> str:
    """Replace comments and strings with spaces. With `long_quotes`, single quotes hold strings too."""
    noise = re.compile(_COMMENT_OR_STRING % ("{0,200}" if long_quotes else ""), re.DOTALL)
    return noise.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), code)


class Language(ABC):
    TAGS: ClassVar[tuple[str, ...]]  # the names that a fenced block may give it
    DEFINITION: ClassVar[re.Pattern[str]]  # matches the start of a function, with its `name` as a group
    ERROR_STATUSES: ClassVar[tuple[tuple[str, str], ...]]  # as in `Commands`
    HAS_SINGLE_QUOTED_STRINGS = False

    @abstractmethod
    def find_toolchain(self) -> Toolchain:
        """Find the compiler or the runtime, or raise an `InputError` that names what is missing."""

    @abstractmethod
    def commands(self, task: Task, source: str, tools: Toolchain) -> Commands:
        """Return the files and the commands that test a program."""

    def join_restated(self, head: str, code: str) -> str:
        """Join the starter's imports and helpers, in `head`, to code that restates its function."""
        return f"{head}\n{code}"

    def blanked(self, code: str) -> str:
        return blank_comments_and_strings(code, self.HAS_SINGLE_QUOTED_STRINGS)

    def _signatures(self, code: str) -> Iterator[re.Match[str]]:
        return self.DEFINITION.finditer(blank_comments_and_strings(code))


# console.assert only prints, and Node then exits with 0. Here it counts.
_JAVASCRIPT_RUNNER = """(() => {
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


class JavaScript(Language):
    """JavaScript, run with Node. The answer and the tests each have their own globals, and results cross as copies."""

    TAGS = ("javascript", "js", "node")
    DEFINITION = re.compile(
        r"^(?:const|let|var|function) +(?P<name>[\w$]+) *(?:\(|= *(?:\(|function|\w+ *=>))", re.MULTILINE
    )
    HAS_SINGLE_QUOTED_STRINGS = True
    ERROR_STATUSES = (
        ("AssertionError", "wrong_answer"),
        ("SyntaxError", "syntax_error"),
        ("out of memory", "out_of_memory"),
    )

    def find_toolchain(self) -> Toolchain:
        node = _tool_output(_find_program("node", "JavaScript"), "-p", "process.execPath")
        folders = [node, node.removesuffix("bin/node") + "lib", "/usr/share/nodejs", "/etc/ssl/openssl.cnf"]
        return Toolchain({"node": node}, tuple(existing_paths(folders)))

    def commands(self, task: Task, source: str, tools: Toolchain) -> Commands:
        tests = _tests_of(task)
        names = sorted({match["name"] for match in self._signatures(task.starter or task.reference or source)})
        text = _JAVASCRIPT_RUNNER % (json.dumps([source, tests, names]), SECRET)
        run = (tools.programs["node"], f"--max-old-space-size={task.memory_mb // 2}", "main.js")
        return Commands((("main.js", text),), (), run, (("OPENSSL_CONF", "/dev/null"),), self.ERROR_STATUSES)


class Cpp(Language):
    """C++, built with g++."""

    TAGS = ("cpp", "c++", "cc", "c")
    DEFINITION = re.compile(
        r"^[ \t]{0,8}(?!(?:else|return|do)\b)(?P<type>[A-Za-z][\w:<>,*& ]{0,100}?[ >*&])(?!(?:if|for|while|switch)\b)"
        r"(?P<name>\w+) *\((?P<parameters>[^(){};]{0,300})\)[a-z ]{0,20}\s{0,20}\{",
        re.MULTILINE,
    )
    _HEADERS = "algorithm climits cstring iostream map math.h stdio.h stdlib.h string vector"
    # A bool that was never returned or set can be neither 0 nor 1, and so satisfy both assert(x) and assert(!x).
    _TRAPS = ("-fsanitize=return,bool", "-fsanitize-undefined-trap-on-error")
    ERROR_STATUSES = (("Assertion", "wrong_answer"), ("bad_alloc", "out_of_memory"))

    def find_toolchain(self) -> Toolchain:
        compiler = _find_program("g++", "C++")
        return Toolchain({"g++": str(compiler.resolve())}, tuple(_c_folders(compiler)))

    def commands(self, task: Task, source: str, tools: Toolchain) -> Commands:
        tests = _tests_of(task)
        # A macro of the answer's could rewrite the tests.
        undone = sorted({"main", *re.findall(r"# {0,9}define +(\w+)", source, re.MULTILINE)})
        # The tests call through the starter's signatures. Another return type could equal everything, and a string
        # literal could choose libc's function of the same name.
        casts = (
            f"{match['type']} typed_{match['name']}({match['parameters']}) "
            f"{{ return {match['name']}({', '.join(_argument_names(match['parameters']))}); }}\n"
            f"#define {match['name']}(...) typed_{match['name']}(__VA_ARGS__)"
            for match in self._signatures(task.starter)
        )
        text = "\n".join(
            [
                *(f"#include <{header}>" for header in self._HEADERS.split()),
                "#define main answer_main",
                source,
                *(f"#undef {name}" for name in undone),
                *casts,
                re.sub(r"\bint\s+main\s*\(\s*\)", "void run_tests_()", tests),
                f'int main() {{ run_tests_(); printf("{SECRET}"); }}',
            ]
        )
        compiler, libraries = tools.programs["g++"], ["-lcrypto"] if "<openssl/" in source else []
        build = (compiler, "-std=c++17", "-w", "-pipe", *self._TRAPS, "main.cpp", "-o", "main", *libraries)
        return Commands((("main.cpp", text),), (build,), ("./main",), (_search_path([compiler]),), self.ERROR_STATUSES)


# Copies a result into the JDK's own classes, so that `equals` is theirs.
_JAVA_BRIDGE = """
    static Object call(String name, Object... arguments) {
        try {
            Class<?> theirs = Class.forName("answer.Solution");
            java.lang.reflect.Constructor<?> make = theirs.getDeclaredConstructor();
            make.setAccessible(true);
            for (java.lang.reflect.Method method : theirs.getDeclaredMethods()) {
                if (!method.getName().equals(name) || method.getParameterCount() != arguments.length) continue;
                method.setAccessible(true);
                try { return plain(method.invoke(make.newInstance(), arguments)); }
                catch (IllegalArgumentException anotherOverload) {}
            }
            throw new NoSuchMethodException(name);
        } catch (ReflectiveOperationException error) {
            throw new RuntimeException(error.getCause() == null ? error : error.getCause());
        }
    }
    static Object plain(Object value) {
        if (value instanceof Optional) return ((Optional<?>) value).map(Solution::plain);
        if (value instanceof List || value instanceof Set) {
            Collection<Object> copy = value instanceof List ? new ArrayList<>() : new LinkedHashSet<>();
            for (Object item : (Collection<?>) value) copy.add(plain(item));
            return copy;
        }
        if (value instanceof Map) {
            Map<Object, Object> copy = new LinkedHashMap<>();
            ((Map<?, ?>) value).forEach((key, item) -> copy.put(plain(key), plain(item)));
            return copy;
        }
        return value == null || value.getClass().getClassLoader() == null ? value : new Object();
    }
"""
_JAVA_MAIN = (
    f'public static void main(String[] none) throws Exception {{ Main.main(none); System.out.print("{SECRET}"); }}'
)


class Java(Language):
    """Java. The answer is compiled into its own package, and the tests reach it through a class of the same name."""

    TAGS = ("java",)
    DEFINITION = re.compile(
        r"(?:^|(?<=[{}]))[ \t]{0,16}(?:(?:public|private|protected|static|final) ){0,4}(?!(?:else|return|new)\b)"
        r"(?P<type>[A-Za-z][\w<>,.\[\]? ]{0,100}?) (?!(?:if|for|while|switch|catch)\b)(?P<name>\w+) *"
        r"\((?P<parameters>[^(){};]{0,300})\)[\w ,]{0,100}\s{0,20}\{",
        re.MULTILINE,
    )
    _IMPORT = re.compile(r"^(?:import [\w .*]+|package [\w.]+);", re.MULTILINE)
    _CLASS = re.compile(r"\bclass Solution\b[^{]{0,100}\{")
    _FAST_START = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-XX:ActiveProcessorCount=1")
    ERROR_STATUSES = (("AssertionError", "wrong_answer"), ("OutOfMemoryError", "out_of_memory"))

    def find_toolchain(self) -> Toolchain:
        settings = _tool_output(_find_program("javac", "Java"), "-J-XshowSettings:properties", "-J-version")
        home = Path(re.findall(r"java\.home = (.*)", settings)[0])
        folders = (home, *Path("/etc").glob("java*"))  # Debian keeps a JDK's settings there
        return Toolchain({name: str(home / "bin" / name) for name in ("java", "javac")}, tuple(map(str, folders)))

    def join_restated(self, head: str, code: str) -> str:
        """Join the starter's helpers to a whole class, or the starter to bare methods."""
        opening, given = self._CLASS.search(self.blanked(code)), self._CLASS.search(self.blanked(head))
        imports = "\n".join(self._IMPORT.findall(head + "\n" + code))
        if not opening or not given:
            return f"{imports}\n{self._IMPORT.sub('', head + code)}"
        with_helpers = code[: opening.end()] + head[given.end() :] + code[opening.end() :]
        return f"{imports}\n{self._IMPORT.sub('', with_helpers)}"

    def commands(self, task: Task, source: str, tools: Toolchain) -> Commands:
        imports = "\n".join(["import java.util.*;", "import java.util.stream.*;", *self._IMPORT.findall(task.starter)])
        answer = re.sub(r"^public (?=(?:final )?class (?!Solution\b))|^package .*", "", source, flags=re.MULTILINE)
        methods = "\n".join(
            f"{match['type']} {match['name']}({match['parameters']}) "
            f'{{ return ({match["type"]}) call("{match["name"]}", '
            f"new Object[] {{{', '.join(_argument_names(match['parameters']))}}}); }}"
            for match in self._signatures(task.starter)
        )
        tests = "\n".join([imports, task.harness, *task.tests])
        files = {
            "Solution.java": f"package answer; import java.util.*; import java.util.stream.*;\n{answer}",
            "Main.java": "\n".join([tests, "class Solution {", methods, _JAVA_BRIDGE, _JAVA_MAIN, "}"]),
        }
        options = (f"-J{option}" for option in (*self._FAST_START, "-Xmx512m"))
        build = (tools.programs["javac"], *options, "-proc:none", "-nowarn", "-encoding", "UTF-8", "-d", ".", *files)
        run = (tools.programs["java"], *self._FAST_START, f"-Xmx{task.memory_mb // 2}m", "-cp", ".", "Solution")
        return Commands(tuple(files.items()), (build,), run, (), self.ERROR_STATUSES)


_GO_PACKAGES = """
    bufio bytes cmp container/heap container/list crypto/md5 crypto/sha256 encoding/hex encoding/json errors fmt maps
    math math/big math/bits math/cmplx math/rand os reflect regexp runtime slices sort strconv strings sync time unicode
    unicode/utf8
""".split()  # noqa: SIM905
# All that HumanEval-X uses of testify, which isn't part of Go.
_GO_RUNNER = """
type checker_ struct{}
func (checker_) Equal(expected, actual interface{}, _ ...interface{}) {
    if !reflect.DeepEqual(expected, actual) {
        fmt.Fprintf(os.Stderr, "not equal: expected %#v, got %#v", expected, actual)
        os.Exit(1)
    }
}
"""


class Go(Language):
    """Go, built with the compiler and linker alone, against standard packages that are compiled once."""

    TAGS = ("go", "golang")
    DEFINITION = re.compile(r"^func (?P<name>\w+)", re.MULTILINE)
    _IMPORTS = re.compile(r"^(?:package \w+|import\s*\([^()]*\)|import .*)", re.MULTILINE)
    ERROR_STATUSES = (
        ("not equal", "wrong_answer"),
        ("out of memory", "out_of_memory"),
        ("cannot allocate", "out_of_memory"),
    )

    def find_toolchain(self) -> Toolchain:
        go = _find_program("go", "Go")
        root, tools = _tool_output(go, "env", "GOROOT", "GOTOOLDIR").splitlines()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anchordlm" / "go"
        cache.mkdir(parents=True, exist_ok=True)
        environment = {**os.environ, "GOCACHE": str(cache), "CGO_ENABLED": "0", "GO111MODULE": "off", "GOFLAGS": ""}
        line = "{{if .Export}}packagefile {{.ImportPath}}={{.Export}}{{end}}"
        listing = ("list", "-e", "-export", "-deps", "-f", line, *_GO_PACKAGES)
        archives = _tool_output(go, *listing, environment=environment)
        programs = {name: str(Path(tools, name).resolve()) for name in ("compile", "link")}
        return Toolchain(programs, (root, str(Path(tools).resolve()), str(cache)), archives)

    def commands(self, task: Task, source: str, tools: Toolchain) -> Commands:
        tests = _tests_of(task).replace("t *testing.T", "").replace("assert.New(t)", "checker_{}")
        calls = "".join(f"{name}(); " for name in re.findall(r"^func (Test\w*)", tests, re.MULTILINE))
        files = {
            "answer.go": self._with_imports(re.sub(r"^func main\(", "func answerMain(", source, flags=re.MULTILINE)),
            "tests.go": self._with_imports(f'{tests}{_GO_RUNNER}func main() {{ {calls}fmt.Print("{SECRET}") }}'),
            "packages": tools.import_config,
        }
        compiler, linker = tools.programs["compile"], tools.programs["link"]
        build = (
            (compiler, "-p", "main", "-importcfg", "packages", "-o", "main.a", "answer.go", "tests.go"),
            (linker, "-s", "-w", "-importcfg", "packages", "-o", "main", "main.a"),
        )
        return Commands(tuple(files.items()), build, ("./main",), (("GOMAXPROCS", "2"),), self.ERROR_STATUSES)

    def _with_imports(self, code: str) -> str:
        """Import exactly the packages that the code uses. To Go an unused import, as in a prompt, is an error."""
        written = re.findall(r'(?:(\w+) +)?"([\w/.]+)"', " ".join(self._IMPORTS.findall(code)).replace("import", ""))
        code = self._IMPORTS.sub("", code)
        plain = blank_comments_and_strings(code)
        known = {path.rpartition("/")[2]: path for path in _GO_PACKAGES}
        imported = {alias or path.rpartition("/")[2]: path for alias, path in written}
        known |= imported
        variables = set(re.findall(r"\b(\w+) := (?!\1\.)", plain))
        used = set(re.findall(r"(?<![\w.])(\w+)\.[A-Z]", plain)) - (variables - imported.keys())
        imports = (f'import {name} "{known[name]}"' for name in sorted(used & known.keys()))
        return "\n".join(["package main", *imports, code])


# All that HumanEval-X's tests use of the rand crate, with a fixed seed.
_RUST_RAND = """
mod rand {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static STATE: AtomicU64 = AtomicU64::new(0);
    pub fn random<T: From<u32>>() -> T {
        let next = STATE.load(Relaxed).wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        STATE.store(next, Relaxed);
        T::from((next >> 33) as u32)
    }
    pub struct Generator;
    pub fn thread_rng() -> Generator { Generator }
    impl Generator {
        pub fn gen(&mut self) -> i32 { random::<u32>() as i32 }
        pub fn gen_range(&mut self, low: i32, high: i32) -> i32 { low + random::<u32>() as i32 % (high - low) }
    }
}
"""


class Rust(Language):
    """Rust, built with rustc and the standard library alone."""

    TAGS = ("rust", "rs")
    DEFINITION = re.compile(
        r"^[ \t]{0,8}(?:pub )?fn (?P<name>\w+)(?:<[^()]{0,100}>)? *\((?P<parameters>[^{;]{0,300}?)\)\s{0,20}"
        r"(?:->[^{;]{1,200})?\{",
        re.MULTILINE,
    )
    _USE = re.compile(r"^use [^;]{1,300};", re.MULTILINE)
    ERROR_STATUSES = (("assertion", "wrong_answer"), ("memory allocation", "out_of_memory"))

    def find_toolchain(self) -> Toolchain:
        root, linker = _tool_output(_find_program("rustc", "Rust"), "--print", "sysroot"), _find_program("cc", "Rust")
        programs = {"rustc": f"{root}/bin/rustc", "cc": str(linker.resolve())}
        return Toolchain(programs, (f"{root}/bin", f"{root}/lib", *_c_folders(linker)))

    def join_restated(self, head: str, code: str) -> str:
        """Bring in the starter's imports by a glob, which the code may override. Importing twice is an error."""
        imports = " ".join(f"pub {line}" for line in self._USE.findall(head))
        return f"mod starter {{ {imports} }} use starter::*;\n{self._USE.sub('', head)}\n{code}"

    def commands(self, task: Task, source: str, tools: Toolchain) -> Commands:
        tests = re.sub(r"#\[cfg\(test\)\]", "", _tests_of(task))
        calls = "".join(f"checks::{name}(); " for name in re.findall(r"#\[test\]\s*fn (\w+)", tests))
        # The tests call through the task's signatures, so that no other return type can equal everything.
        signatures = {match["name"]: match for match in self.DEFINITION.finditer(task.starter + (task.reference or ""))}
        typed = "\n".join(
            f"{match[0]} super::{match['name']}({', '.join(_argument_names(match['parameters'], name_first=True))}) }}"
            for match in signatures.values()
            if re.search(rf"\b{match['name']}\(", blank_comments_and_strings(tests))
        )
        tests = re.sub(r"#\[test\]\s*fn", "pub fn", tests)
        tests = re.sub(r"mod tests\s*\{", lambda _: f"mod checks {{ {_RUST_RAND}\n{typed}\n", tests, count=1)
        answer = re.sub(r"\bfn main\(", "fn answer_main(", source)
        text = f'{tests}\nfn main() {{ {calls}print!("{SECRET}"); }}\n{answer}'  # first, out of reach of its macros
        linker = f"linker={tools.programs['cc']}"
        build = (tools.programs["rustc"], "--edition=2021", "-Awarnings", "-Cstrip=symbols", "-C", linker, "main.rs")
        environment = (_search_path(tools.programs.values()),)
        return Commands((("main.rs", text),), (build,), ("./main",), environment, self.ERROR_STATUSES)


def _tests_of(task: Task) -> str:
    return "\n".join((task.harness, *task.tests))


def _find_program(name: str, language: str) -> Path:
    if not (path := shutil.which(name)):
        raise InputError(
            f"{language} tasks need `{name}`, which isn't on the PATH. Install it, or choose another language."
        )
    return Path(path)


def _tool_output(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    """Return what a tool prints about itself. No answer's code is ever run this way."""
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        raise InputError(f"`{Path(command[0]).name} {command[1]}` failed: {result.stderr.strip()[-300:]}")
    return result.stdout.strip() or result.stderr.strip()


def _c_folders(compiler: Path) -> list[str]:
    """Return a C compiler's own folders. Its whole prefix is left out, since that may be a user's ~/.local."""
    prefixes = (compiler.resolve().parents[1], Path("/usr"), Path("/usr/local"))
    parts = [str(prefix / part) for prefix in prefixes for part in ("bin", "include", "lib", "lib64", "libexec")]
    return existing_paths([*parts, *map(str, prefixes[0].glob("*-linux-gnu")), "/etc/alternatives"])


def _search_path(programs: Iterable[str]) -> tuple[str, str]:
    return "PATH", ":".join([*(str(Path(program).parent) for program in programs), "/usr/bin"])


def _argument_names(parameters: str, name_first: bool = False) -> list[str]:
    while (simpler := re.sub(r"<[^<>]*>|\([^()]*\)", " ", parameters)) != parameters:
        parameters = simpler
    parts = (part.partition(":")[0] if name_first else part for part in parameters.split(",") if part.strip())
    return [re.findall(r"\w+", part)[-1] for part in parts]
