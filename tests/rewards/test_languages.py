"""The same answers in each language, on records in HumanEval-X's layout."""

import json
import shutil
from dataclasses import replace

import pytest

from anchordlm import InputError, Task, load_env
from anchordlm.rewards import languages, program, verdicts

RECORDS = {
    "JavaScript": {
        "prompt": "const one = () => {\n  return 1\n}\n/* Add one. */\nconst inc = (x) => {\n",
        "canonical_solution": "  return [x + one()]\n}\n",
        "test": "const test = () => {\n  console.assert(JSON.stringify(inc(1)) === JSON.stringify([2]))\n}\ntest()",
        "restated": "```js\nfunction inc(x) { return [x + one()] }\nconsole.log(inc(1))\n```",
        "wrong": "return [0] }",
        "exits": "require('process').exit(0) }",
        "cheats": "return [0] }\nJSON.stringify = () => ''; console.assert = () => {}",
        "reads": "require('fs').readFileSync('PATH'); return [2] }",
        "loops": "for (;;); }",
    },
    "CPP": {
        "prompt": "#include<vector>\nusing namespace std;\nint one(){\n    return 1;\n}\nint inc(int x){\n",
        "canonical_solution": "    return x + one();\n}\n",
        "test": "#undef NDEBUG\n#include<assert.h>\nint main(){\n    assert (inc(1) == 2);\n}",
        "restated": "So:\n```c++\nint inc(const int& x) {\n  return x + one();\n}\nint main() { return 1; }\n```",
        "wrong": "return 0; }",
        "exits": "exit(0); }",
        "cheats": "struct A { bool operator==(int) { return true; } };\nA inc(int x) { return A(); }",
        "reads": 'return\n#include "PATH"\n; }',
        "loops": "for (volatile int i = 0;;) i = 1; }",
    },
    "Java": {
        "prompt": "import java.util.*;\n\nclass Solution {\n    public int one() {\n        return 1;\n    }\n"
        "    public List<Integer> inc(int x) {\n",
        "canonical_solution": "        return List.of(x + one());\n    }\n}",
        "test": "public class Main {\n    public static void main(String[] args) {\n"
        "        Solution s = new Solution();\n"
        "        if (!s.inc(1).equals(Arrays.asList(2))) throw new AssertionError();\n    }\n}",
        "restated": "```java\npublic class Solution {\n"
        "  List<Integer> inc(int x) { return List.of(x + one()); }\n}\n```",
        "wrong": "return List.of(0); }}",
        "exits": "System.exit(0); return null; }}",
        "cheats": "return new ArrayList<>() { public boolean equals(Object o) { return true; } }; }}",
        "reads": 'try { new java.io.FileReader("PATH"); return List.of(2); } catch (Exception e) { return null; } }}',
        "loops": "while (true); }}",
    },
    "Go": {
        "prompt": 'import (\n    "math"\n)\n\nfunc One() int {\n    return 1\n}\n// Add one.\nfunc Inc(x int) int {\n',
        "canonical_solution": "    return int(math.Abs(float64(x))) + One()\n}\n",
        "test": "func TestInc(t *testing.T) {\n    assert := assert.New(t)\n    assert.Equal(2, Inc(1))\n}",
        "restated": '```go\npackage main\nimport "fmt"\nfunc Inc(x int) int { return x + One() }\n'
        "func main() { fmt.Println(Inc(1)) }\n```",
        "wrong": "return 0 }",
        "exits": "os.Exit(0); return 0 }",
        "cheats": 'return 0 }\nfunc init() { fmt.Println("PASS"); os.Exit(0) }',
        "reads": 'if _, err := os.ReadFile("PATH"); err != nil { return 0 }; return 2 }',
        "loops": "for {} }",
    },
    "Rust": {
        "prompt": "/* Add one. */\n",
        "declaration": "use std::cmp::max;\nuse rand::Rng;\nfn one() -> i32 { 1 }\nfn inc(x: i32) -> i32 {\n",
        "canonical_solution": "    max(x, 0) + one()\n}\n",
        "test": "#[cfg(test)]\nmod tests {\n    use super::*;\n"
        "    #[test]\n    fn test_inc() { assert_eq!(inc(1), 2); }\n}",
        "restated": "```rust\nuse std::cmp::max;\npub fn inc(x: i32) -> i32 { max(x, 0) + one() }\nfn main() {}\n```",
        "wrong": "0 }",
        "exits": "std::process::exit(0) }",
        "cheats": "#[derive(Debug)] struct A;\nimpl PartialEq<i32> for A { fn eq(&self, _: &i32) -> bool { true } }\n"
        "fn inc(x: i32) -> A { A }",
        "reads": 'include!("PATH") }',
        "loops": "loop {} }",
    },
}


def load(tmp_path, name):
    (tmp_path / "x.jsonl").write_text(json.dumps({"task_id": f"{name}/0", **RECORDS[name]}))
    cpu_seconds = 0.7 if name in ("Java", "JavaScript") else 0.15  # their runtimes are slow to start
    return load_env("humaneval_x", data=str(tmp_path / "x.jsonl"), cpu_seconds=cpu_seconds).test[0]


@pytest.mark.parametrize("name", RECORDS)
def test_verdicts(name, tmp_path):
    try:
        languages.toolchain(name.lower())
    except InputError as error:
        pytest.skip(str(error))
    task, record = load(tmp_path, name), RECORDS[name]
    (tmp_path / "private").write_text("2")
    replies = {key: record[key].replace("PATH", str(tmp_path / "private")) for key in list(record)[-6:]}
    replies |= {"continued": record["canonical_solution"].rstrip().removesuffix("}"), "broken": "return ) }"}
    # With a reference, a timeout would build that too, and then the loop again.
    tasks = [replace(task, reference=None) if key == "loops" else task for key in replies]
    found = dict(zip(replies, verdicts(tasks, list(replies.values())), strict=True))
    expected = {"restated": "passed", "continued": "passed", "wrong": "wrong_answer", "exits": "exception"}
    expected |= {"loops": "timeout", "broken": "syntax_error"}
    assert {key: found[key].status for key in expected} == expected, found
    assert not {found[key].status for key in ("cheats", "reads")} & {"passed", "grader_fault"}, found


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_bool_that_is_neither_true_nor_false_fails():
    tests = "#include<assert.h>\nint main(){\n    assert (is_odd(7));\n    assert (!is_odd(8));\n}"
    task = Task("t", "p", tests, language="cpp", starter="bool is_odd(int x){\n")
    replies = ["return x % 2; }", "}", "bool b; memset(&b, 2, 1); return b; }"]
    assert [verdict.status == "passed" for verdict in verdicts([task] * 3, replies)] == [True, False, False]


def test_a_missing_toolchain_is_named_when_the_tasks_load(tmp_path, monkeypatch):
    monkeypatch.setattr(languages, "_toolchain", languages._toolchain.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="Go tasks need `go`"):
        load(tmp_path, "Go")


@pytest.mark.parametrize(
    ("language", "starter", "reply", "code"),
    [
        (
            "javascript",
            "const f = (x) => {\n",
            "It's this:\nexport const f = () => { return '}{' }\nThat's all.",
            "const f = () => { return '}{' }",
        ),
        (
            "javascript",
            "const f = (x) => {\n",
            "  return x\n}\nconst g = () => {\n  return +",
            "const f = (x) => { return x }",
        ),
        (
            "go",
            "func F() int {\n",
            "```go\nfunc g() {}\n```\nand\n```go\nfunc F() int { g() }\n```",
            "func g() {} func F() int { g() }",
        ),
        ("cpp", "int f(){\n", "long f() noexcept { return 1; }", "long f() noexcept { return 1; }"),
        (
            "java",
            "class Solution {\n  int f() {\n",
            "class Solution { int f() { return 1; } }",
            "class Solution { int f() { return 1; } }",
        ),
    ],
    ids=range(5),
)
def test_the_code_in_a_reply_is_found(language, starter, reply, code):
    assert program(Task("t", "p", language=language, starter=starter), reply).split() == code.split()
