"""An environment (env) turns data into training, validation and test tasks.

A recipe names it in `env.name`. The other keys of `env` are its options. Every env takes these four:

- `cpu_seconds` (usually 5) and `memory_mb` (usually 1024) limit each answer in the sandbox.
- `stop` is a string or a list of strings. A reply is graded only up to the first one.
- `constraints` adds random constraints that each task's reference meets. It is a mapping, such as
  `{kinds: [call, words], held_out: [words]}`. `kinds` may list any kind of constraint but `lemma` and `json_keys`, and
  by default suits the task. The kinds in `held_out` are kept out of training, and given to about half of the test
  tasks. `per_task` (1) is the most constraints to add, and `seed` (0) changes the draw.

**Data.** `data` is a file, a folder or a Hugging Face Hub id. A file is JSON Lines, a JSON list, CSV, TSV or Parquet,
with at most 500 million characters. Text must be UTF-8, and may be gzipped. In a folder, only files with `train`,
`validation` or `test` in their names are read. Without `data`, a benchmark comes from the Hub. Loading from the Hub has
been tested only with mocks.

**Your own tasks.** The envs `code`, `math` and `text` read these fields. In a CSV cell, write a list as JSON.

| Field | Meaning |
|---|---|
| `prompt` | Text or a chat. |
| `task_id` | Optional. The default is the row's number, from 0. |
| `system` or `system_prompt` | An optional system prompt. |
| `reference` | An optional right answer. Fine-tuning, the env `infill` and the arm `oracle` need it. |
| `constraints` | An optional list, such as `["max words 80"]`. |
| `split` | `train`, `validation` or `test`. Give it on every task or on none. |
| any other | Kept in `task.metadata`, under its name in lower case. |

The option `fields` maps these names to yours, as in `{prompt: Question, answer: extra.result}`.

**Chats.** A chat is a list of messages, each with a `role` and a `content`. It goes through the backbone's chat
template. Without a template, the contents are joined by blank lines. If the last message is the assistant's, the
backbone continues it. Files in TRL's and verl's layouts load unchanged. In a `messages` column, the last reply becomes
the reference.

**Splits.** If your data names no splits, or has only a training split, tasks are assigned by a hash of the prompt.
Tasks with the same prompt go to the same split. The exception is a prompt that is repeated with different constraints.
Those tasks may go to different splits. They stay together if they share a reference, or have an `answer` or `problem`
field. Adding tasks can move a few between splits, so give a growing file a `split` field.

**Overlap with the test set.** A run is refused if a training or validation task repeats a test task. Two tasks match if
they have the same `metadata["problem"]`, the same prompt and constraints, or the same prompt and answer. If the test
tasks come from another data set, a shared description or reference of 40 or more characters is also a match. Case and
spacing are ignored, but paraphrases are not detected. `evaluation.overlap=drop` leaves the repeats out, and `keep` only
warns. A saved policy keeps hashes of its training tasks, so later runs and comparisons are checked too.

**Your own env.** Write a function that returns the same `Splits` on every call. Name it as `file.py:function`, as
`module:function`, or by an entry point in the group `anchordlm.envs`. Its parameters are its options.
"""

from typing import Annotated

from pydantic import Field

# The types of options that many environments take. `load_env` checks options against an environment's signature.
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
