r"""A maths reply is graded by its final answer. The rules for finding and comparing it are our own design.

**Finding it.** The last marked answer counts. Marks include `\boxed{}`, `####`, `<answer>` tags, `A:`, and "The answer
is" in several languages. Without a mark, the answer comes from the last sentence that has a value. If that sentence has
several, a bold one wins, and numbers repeated from the question rank lowest. Only the reply's last 20,000 characters
are searched, and an answer may have at most 1,000 characters.

**Comparing it.** The right answer's type decides the comparison. Formulas go to math-verify and SymPy, with a time
limit of `env.cpu_seconds`. No text is evaluated as Python.

| Type | Right answer | Passes | Fails |
|---|---|---|---|
| number | `1250` | `1,250`, `x = 1250`, `1.25e3` | `1000 + 250`, `1250 or 1300` |
| fraction | `1/3` | `0.333333` (six digits) | `0.33` |
| with a unit | `12 m` | `12`, `12 metres` | `12 cm`, `1200 cm` |
| percentage | `25` | `25%` | `0.25` |
| expression | `x^2 - 1` | `(x-1)(x+1)` | `x^2 - 1 = 0` |
| equation | `y = 2x + 3` | `2x + 3`, `2x - y + 3 = 0` | `z = 2x + 3` |
| tuple or matrix | `(1, 2, 3)` | `1, 2, 3` | `(1, 3, 2)` |
| list | `1, 1, 2` | `2, 1, 1` | `1, 2` |
| set | `\{1, 4\}` | `4, 1` | `(1, 4)` |
| interval | `[2, \infty)` | `x \ge 2` | `x > 2` |
| ratio | `1:2:3` | `2:4:6` | `1:3:2` |
| time | `4:30 PM` | `16:30`, `4:30` | `4:30 AM` |
| choice, A to J | `B` | `(B) 14` | `14`, `B or C` |
| text | `east` | `\text{East}` | `west` |

Numbers written as words are not read. The question settles ambiguous cases: whether `(2, 5)` is a point or an interval,
whether `4:30` is a ratio, and whether a list's order matters.
"""
