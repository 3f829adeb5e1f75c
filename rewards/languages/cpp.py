"""C++, built with g++."""

import re

from anchordlm import Task
from anchordlm.rewards.languages.common import Toolchain, argument_names, bare, c_folders, find, search_path
from anchordlm.rewards.sandbox.jobs import SECRET, Commands

TAGS = ("cpp", "c++", "cc", "c")
DEFINITION = re.compile(
    r"^[ \t]{0,8}(?!(?:else|return|do)\b)(?P<type>[A-Za-z][\w:<>,*& ]{0,100}?[ >*&])(?!(?:if|for|while|switch)\b)"
    r"(?P<name>\w+) *\((?P<parameters>[^(){};]{0,300})\)[a-z ]{0,20}\s{0,20}\{",
    re.MULTILINE,
)
_HEADERS = ("algorithm", "climits", "cstring", "iostream", "map", "math.h", "stdio.h", "stdlib.h", "string", "vector")
# A bool that was never returned or set can be neither 0 nor 1, and so satisfy both assert(x) and assert(!x).
_TRAPS = ("-fsanitize=return,bool", "-fsanitize-undefined-trap-on-error")
_SIGNS = (("Assertion", "wrong_answer"), ("bad_alloc", "out_of_memory"))


def toolchain() -> Toolchain:
    compiler = find("g++", "C++")
    return Toolchain({"g++": str(compiler.resolve())}, tuple(c_folders(compiler)))


def restate(head: str, code: str) -> str:
    return f"{head}\n{code}"


def commands(task: Task, source: str, tools: Toolchain) -> Commands:
    tests = "\n".join((task.harness, *task.tests))
    # A macro of the answer's could rewrite the tests.
    undone = sorted({"main", *re.findall(r"# {0,9}define +(\w+)", source, re.MULTILINE)})
    # The tests call through the starter's signatures. Another return type could equal everything, and a string
    # literal could choose libc's function of the same name.
    casts = (
        f"{match['type']} typed_{match['name']}({match['parameters']}) "
        f"{{ return {match['name']}({', '.join(argument_names(match['parameters']))}); }}\n"
        f"#define {match['name']}(...) typed_{match['name']}(__VA_ARGS__)"
        for match in DEFINITION.finditer(bare(task.starter))
    )
    text = "\n".join(
        [
            *(f"#include <{header}>" for header in _HEADERS),
            "#define main answer_main",
            source,
            *(f"#undef {name}" for name in undone),
            *casts,
            re.sub(r"\bint\s+main\s*\(\s*\)", "void run_tests_()", tests),
            f'int main() {{ run_tests_(); printf("{SECRET}"); }}',
        ]
    )
    compiler, libraries = tools.programs["g++"], ["-lcrypto"] * ("<openssl/" in source)
    build = (compiler, "-std=c++17", "-w", "-pipe", *_TRAPS, "main.cpp", "-o", "main", *libraries)
    return Commands((("main.cpp", text),), (build,), ("./main",), (search_path([compiler]),), _SIGNS)
