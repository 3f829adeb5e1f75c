"""Java. The answer is compiled into a package of its own, and the tests reach it through a class of the same name."""

import re
from pathlib import Path

from anchordlm import Task
from anchordlm.rewards.languages.common import Toolchain, argument_names, ask, bare, find
from anchordlm.rewards.sandbox.jobs import SECRET, Commands

TAGS = ("java",)
DEFINITION = re.compile(
    r"(?:^|(?<=[{}]))[ \t]{0,16}(?:(?:public|private|protected|static|final) ){0,4}(?!(?:else|return|new)\b)"
    r"(?P<type>[A-Za-z][\w<>,.\[\]? ]{0,100}?) (?!(?:if|for|while|switch|catch)\b)(?P<name>\w+) *"
    r"\((?P<parameters>[^(){};]{0,300})\)[\w ,]{0,100}\s{0,20}\{",
    re.MULTILINE,
)
_IMPORT = re.compile(r"^(?:import [\w .*]+|package [\w.]+);", re.MULTILINE)
_CLASS = re.compile(r"\bclass Solution\b[^{]{0,100}\{")
_QUICK = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-XX:ActiveProcessorCount=1")
_SIGNS = (("AssertionError", "wrong_answer"), ("OutOfMemoryError", "out_of_memory"))
# Copies a result into the JDK's own classes, so that `equals` is theirs.
_BRIDGE = """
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


def toolchain() -> Toolchain:
    settings = ask(find("javac", "Java"), "-J-XshowSettings:properties", "-J-version")
    home = Path(re.findall(r"java\.home = (.*)", settings)[0])
    folders = (home, *Path("/etc").glob("java*"))  # Debian keeps a JDK's settings there
    return Toolchain({name: str(home / "bin" / name) for name in ("java", "javac")}, tuple(map(str, folders)))


def restate(head: str, code: str) -> str:
    """The reply is a whole class, which gets the starter's helpers, or only methods."""
    opening, given = _CLASS.search(bare(code)), _CLASS.search(bare(head))
    imports = "\n".join(_IMPORT.findall(head + "\n" + code))
    if not opening or not given:
        return f"{imports}\n{_IMPORT.sub('', head + code)}"
    return imports + "\n" + _IMPORT.sub("", code[: opening.end()] + head[given.end() :] + code[opening.end() :])


def commands(task: Task, source: str, tools: Toolchain) -> Commands:
    imports = "\n".join(["import java.util.*;", "import java.util.stream.*;", *_IMPORT.findall(task.starter)])
    answer = re.sub(r"^public (?=(?:final )?class (?!Solution\b))|^package .*", "", source, flags=re.MULTILINE)
    methods = "\n".join(
        f'{match["type"]} {match["name"]}({match["parameters"]}) {{ return ({match["type"]}) call("{match["name"]}", '
        f"new Object[] {{{', '.join(argument_names(match['parameters']))}}}); }}"
        for match in DEFINITION.finditer(bare(task.starter))
    )
    runner = (
        f'public static void main(String[] none) throws Exception {{ Main.main(none); System.out.print("{SECRET}"); }}'
    )
    files = {
        "Solution.java": f"package answer; import java.util.*; import java.util.stream.*;\n{answer}",
        "Main.java": "\n".join([imports, task.harness, *task.tests, "class Solution {", methods, _BRIDGE, runner, "}"]),
    }
    options = (f"-J{option}" for option in (*_QUICK, "-Xmx512m"))
    build = (tools.programs["javac"], *options, "-proc:none", "-nowarn", "-encoding", "UTF-8", "-d", ".", *files)
    run = (tools.programs["java"], *_QUICK, f"-Xmx{task.memory_mb // 2}m", "-cp", ".", "Solution")
    return Commands(tuple(files.items()), (build,), run, (), _SIGNS)
