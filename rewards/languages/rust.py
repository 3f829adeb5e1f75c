"""Rust, built with rustc and the standard library alone."""

import re

from anchordlm import Task
from anchordlm.rewards.languages.common import Toolchain, argument_names, ask, bare, c_folders, find, search_path
from anchordlm.rewards.sandbox.jobs import SECRET, Commands

TAGS = ("rust", "rs")
DEFINITION = re.compile(
    r"^[ \t]{0,8}(?:pub )?fn (?P<name>\w+)(?:<[^()]{0,100}>)? *\((?P<parameters>[^{;]{0,300}?)\)\s{0,20}"
    r"(?:->[^{;]{1,200})?\{",
    re.MULTILINE,
)
_USE = re.compile(r"^use [^;]{1,300};", re.MULTILINE)
_SIGNS = (("assertion", "wrong_answer"), ("memory allocation", "out_of_memory"))
# All that HumanEval-X's tests use of the rand crate, with a fixed seed.
_RAND = """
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


def toolchain() -> Toolchain:
    root, linker = ask(find("rustc", "Rust"), "--print", "sysroot"), find("cc", "Rust")
    programs = {"rustc": f"{root}/bin/rustc", "cc": str(linker.resolve())}
    return Toolchain(programs, (f"{root}/bin", f"{root}/lib", *c_folders(linker)))


def restate(head: str, code: str) -> str:
    """Importing a name twice is an error, so the starter's imports come in by a glob, which the reply's override."""
    imports = " ".join(f"pub {line}" for line in _USE.findall(head))
    return f"mod starter {{ {imports} }} use starter::*;\n{_USE.sub('', head)}\n{code}"


def commands(task: Task, source: str, tools: Toolchain) -> Commands:
    tests = re.sub(r"#\[cfg\(test\)\]", "", "\n".join((task.harness, *task.tests)))
    calls = "".join(f"checks::{name}(); " for name in re.findall(r"#\[test\]\s*fn (\w+)", tests))
    # The tests call through the task's signatures, so that no other return type can equal everything.
    typed = "\n".join(
        f"{match[0]} super::{match['name']}({', '.join(argument_names(match['parameters'], name_first=True))}) }}"
        for match in {
            match["name"]: match for match in DEFINITION.finditer(task.starter + (task.reference or ""))
        }.values()
        if re.search(rf"\b{match['name']}\(", bare(tests))
    )
    tests = re.sub(r"#\[test\]\s*fn", "pub fn", tests)
    tests = re.sub(r"mod tests\s*\{", lambda _: f"mod checks {{ {_RAND}\n{typed}\n", tests, count=1)
    answer = re.sub(r"\bfn main\(", "fn answer_main(", source)
    text = f'{tests}\nfn main() {{ {calls}print!("{SECRET}"); }}\n{answer}'  # first, out of reach of its macros
    linker = f"linker={tools.programs['cc']}"
    build = (tools.programs["rustc"], "--edition=2021", "-Awarnings", "-Cstrip=symbols", "-C", linker, "main.rs")
    return Commands((("main.rs", text),), (build,), ("./main",), (search_path(tools.programs.values()),), _SIGNS)
