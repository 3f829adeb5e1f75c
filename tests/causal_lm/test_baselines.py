import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModel

from anchordlm import Decoding, Hole, InputError, compare, load_comparison
from anchordlm.causal_lm import endpoint
from anchordlm.causal_lm.baseline import Endpoint, filling
from anchordlm.causal_lm.local import Transformers, Vllm, batches_by_length

CPU = torch.device("cpu"), torch.float32
LINE = Hole("def f(a):\n", "\nprint(f(1))")


@pytest.fixture
def server(monkeypatch):
    """On loopback. It gives the replies in `script` first, and then a right one."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    state = SimpleNamespace(script=[], seen=[], text="ok", retry_after="3")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.seen.append((self.path, self.headers["Authorization"], body))
            right = {"choices": [{"message": {"content": state.text}, "text": state.text}], "model": "m-1"}
            status, reply = (state.script and state.script.pop(0)) or (
                200,
                {**right, "usage": {"completion_tokens": 7}},
            )
            self.send_response(status)
            self.send_header("Retry-After", state.retry_after)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{running.server_port}/v1"
        yield state
        running.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """A clock that only sleeping moves."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(endpoint, "time", clock)
    monkeypatch.setattr("urllib3.util.retry.time", clock)
    return slept


def test_an_endpoint_is_retried_when_it_asks_and_gets_the_settings(server, waits, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    server.script = [(429, {}), (503, {})]
    settings = Endpoint(url=server.url, key_variable="KEY", body={"top_p": None, "extra": 1})
    assert endpoint.Remote("m", settings, None).write(["hi"], Decoding(length=9), [5]) == [("ok", 7, None, None)]
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 9, "temperature": 0, "seed": 5}
    assert server.seen == [("/v1/chat/completions", "Bearer secret", {**body, "extra": 1})] * 3
    assert sum(waits) == 6


def test_the_length_goes_in_the_field_that_is_named(server):
    settings = Endpoint(url=server.url, length_field="max_completion_tokens")
    endpoint.Remote("m", settings, None).write(["hi"], Decoding(length=9), [0])
    ((_, _, body),) = server.seen
    assert body["max_completion_tokens"] == 9 and "max_tokens" not in body


def test_short_prompts_are_not_padded_to_a_very_long_one():
    prompts = [[0] * size for size in (20_000, 5, 900, 30, 7, 21_000, 3000, 4000)]
    assert list(batches_by_length(prompts, 3)) == [[1, 4, 3], [2], [6, 7], [0], [5]]


@pytest.mark.parametrize("retry_after", ["0.5", "soon"])
def test_retries_outlast_a_quota_of_one_minute(server, waits, retry_after):
    server.script, server.retry_after = [(529, {}), *[(429, {})] * 6], retry_after
    assert endpoint.Remote("m", Endpoint(url=server.url), None).write(["hi"], Decoding(), [0])[0].text == "ok"
    assert sum(waits) > 60


def test_a_reply_with_no_text_is_counted_and_named(server, tmp_path):
    entry = f"{{model: m, engine: endpoint, endpoint: {{url: '{server.url}', concurrency: 1}}}}"
    recipe = load_comparison("compare_cpu", [f"backbones=[{entry}]", "envs=[{name: generated, train: 1, test: 3}]"])
    server.script = [(200, {"choices": [{"message": {"content": None}, "finish_reason": "length"}]})] * 2
    for _ in range(2):
        (row,) = compare(recipe, tmp_path)["rows"]
        assert (row["statuses"]["no_reply"], row["no_replies"]) == (2, {"finish_reason: length": 2})
    assert "gave no text for 2 rollouts (finish_reason: length). Raise" in (tmp_path / "report.html").read_text()


def test_requests_and_their_retries_are_spaced_by_the_rate_limit(server, waits):
    server.script = [None, (500, {})]
    endpoint.Remote("m", Endpoint(url=server.url, requests_per_minute=6), None).write(["hi"] * 2, Decoding(), [0, 1])
    assert (len(server.seen), sum(waits)) == (3, 20)


def test_no_key_is_sent_unless_one_is_named(server, waits):
    endpoint.Remote("m", Endpoint(url=server.url, requests_per_minute=30), None).write(["hi"] * 5, Decoding(), range(5))
    assert waits == [0, 2, 2, 2, 2] and {key for _, key, _ in server.seen} == {None}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([(401, "bad key secret")], "401.*bad key <key>"),
        ([(500, {})] * 2, "answered 500"),
        ([(200, [])], "didn't answer as"),
    ],
)
def test_a_failure_names_its_cause_and_never_the_key(server, waits, monkeypatch, script, message):
    monkeypatch.setenv("KEY", "secret")
    server.script = list(script)
    with pytest.raises(InputError, match=message):
        endpoint.Remote("m", Endpoint(url=server.url, key_variable="KEY", retries=1), None).write(
            ["hi"], Decoding(), [0]
        )
    assert len(server.seen) == len(script)


@pytest.mark.parametrize(
    ("chat", "reply"), [(None, "Sure:\n```python\n  return a\n```"), (False, "\n  return a\nmore")]
)
def test_an_endpoint_fills_a_hole(server, chat, reply):
    server.text = reply
    assert endpoint.Remote("m", Endpoint(url=server.url), chat).write([LINE], Decoding(), [0])[0].text == "  return a"


def test_an_endpoint_that_fails_midway_resumes_with_the_replies_that_it_has(server, tmp_path):
    entry = f"{{model: m, engine: endpoint, endpoint: {{url: '{server.url}', concurrency: 1}}}}"
    recipe = load_comparison("compare_cpu", [f"backbones=[{entry}]", "envs=[{name: generated, train: 1, test: 5}]"])
    server.script = [None, None, (400, "no")]
    assert "answered 400" in compare(recipe, tmp_path)["failures"][0]["error"]
    (row,) = compare(recipe, tmp_path)["rows"]
    assert (row["kind"], row["tasks"], row["revision"], row["flops_per_token"], len(server.seen)) == (
        "endpoint",
        5,
        "m-1",
        None,
        6,
    )


@pytest.mark.parametrize(
    ("hole", "continuation", "expected"),
    [
        (LINE, "  # note\n\n  return a\nx", "  return a"),
        (Hole("x = ", "\n"), " 1 + 2\ny", "1 + 2"),
        (Hole("if a:\n  ", ""), "\n  b\n  c", "b\n  c"),
    ],
)
def test_a_continuation_is_cut_to_its_hole(hole, continuation, expected):
    assert filling(hole, continuation) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_local_baseline_is_the_models_own_and_ignores_its_batch(model_folder, kind):
    writer, prompts = Transformers(model_folder(kind), None, *CPU), ["a + b", "for x in xs: while"]
    ids = writer.codec.tokenizer(prompts[0], return_tensors="pt")
    theirs = writer.model.generate(**ids, max_new_tokens=6)[0, ids["input_ids"].shape[1] :]
    assert writer.write(prompts, Decoding(length=6), [0, 1])[0].text == writer.codec.tokenizer.decode(
        theirs, skip_special_tokens=True
    )
    hot = Decoding(length=6, temperature=1.0, top_p=0.9)
    together = writer.write([*prompts, prompts[0]], hot, [0, 1, 2])
    assert together[:1] == writer.write(prompts[:1], hot, [0]) != together[2:]


def test_a_baseline_stops_at_the_end_of_its_line(model_folder):
    writer = Transformers(model_folder("llama"), None, *CPU)
    script, passes = writer.codec.tokenizer.encode("\nz\nqqqq"), []

    def recite(module, inputs, logits):
        passes.append(logits[..., script[len(passes)]].add_(100))

    with writer.model.lm_head.register_forward_hook(recite):
        (written,) = writer.write([LINE], Decoding(length=7), [0])
    assert (written.text, written.tokens, len(passes)) == ("z", 3, 3)


def test_vllm_is_given_the_same_tokens_and_each_rows_seed(model_folder, monkeypatch):
    def generate(prompts, settings, use_tqdm):
        assert settings == [{"seed": 4, "max_tokens": 6, "temperature": 0.5, "top_p": 1.0}]
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=each["prompt_token_ids"])]) for each in prompts]

    stand_in = SimpleNamespace(LLM=lambda *_, **__: SimpleNamespace(generate=generate), SamplingParams=dict)
    monkeypatch.setitem(sys.modules, "vllm", stand_in)
    (written,) = Vllm(model_folder("llama"), None, *CPU, 64).write(["a + b"], Decoding(length=6, temperature=0.5), [4])
    local = Transformers(model_folder("llama"), None, *CPU)
    assert written == ("a + b", 3, local.cost.generation(3, 3), local.codec.encode("a + b", 6))


def test_a_checkpoint_without_its_head_is_refused(model_folder, tmp_path):
    shutil.copytree(model_folder("llama"), tmp_path, dirs_exist_ok=True)
    AutoModel.from_pretrained(model_folder("llama")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lacks 1 tensors, such as lm_head\.weight"):
        Transformers(str(tmp_path), None, *CPU)
