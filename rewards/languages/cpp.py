"""C++, built with g++."""

import re

from anchordlm.rewards.languages.common import Toolchain, bare, c_folders, find, search_path
from anchordlm.rewards.sandbox.jobs import SECRET, Commands

from anchordlm import Task

TAGS = ("cpp", "c++", "cc", "c")
DEFINITION = re.compile(
    r"^[ \t]{0,8}(?!(?:else|return|do)\b)(?P<type>[A-Za-z][\w:<>,*& ]{0,100}?[ >*&])(?!(?:if|for|while|switch)\b)"
    r"(?P<name>\w+) *\([^(){};]{0,300}\)\s{0,20}\{",
    re.MULTILINE,
)
_HEADERS = ("algorithm", "climits", "cstring", "iostream", "map", "math.h", "stdio.h", "stdlib.h", "string", "vector")
_SIGNS = (("Assertion", "wrong_answer"), ("bad_alloc", "out_of_memory"))


def toolchain() -> Toolchain:
    compiler = find("g++", "C++")
    return Toolchain({"g++": str(compiler.resolve())}, tuple(c_folders(compiler)))


def restate(head: str, code: str) -> str:
    return f"{head}\n{code}"


def commands(task: Task, source: str, tools: Toolchain) -> Commands:
    tests = "\n".join((task.harness, *task.tests))
    # A macro of the answer's could rewrite the tests, and another return type could equal everything.
    undone = sorted({"main", *re.findall(r"^\s*#\s*define\s+(\w+)", source, re.MULTILINE)})
    casts = (
        f"#define {match['name']}(...) static_cast<{match['type']}>({match['name']}(__VA_ARGS__))"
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
    build = (compiler, "-std=c++17", "-w", "-pipe", "main.cpp", "-o", "main", *libraries)
    return Commands((("main.cpp", text),), (build,), ("./main",), (search_path([compiler]),), _SIGNS)
