"""Small files of tasks, for the tests of envs."""

import json


def records(first, count):
    return [{"prompt": f"What is {n} + 4?", "answer": n + 4} for n in range(first, first + count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sizes(splits):
    return [len(splits.train), len(splits.validation), len(splits.test)]
