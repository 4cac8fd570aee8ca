"""What the tests of the HTTP API share: replies as they are on the wire, checked against the clients' types."""

import http.client
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cluster import HOST, PATIENCE_S, Router, wait_until
from conversation import user
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter

CHAT = "/v1/chat/completions"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ENDLESS = {"prompt": "Long ago", "ignore_eos": True, "max_tokens": 1_000_000}
USAGE = {"stream_options": {"include_usage": True}, "return_token_ids": True}
_adapters: dict[Any, TypeAdapter[Any]] = {}


def validate(kind: Any, value: Any) -> None:
    """The clients themselves accept nearly anything."""
    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    _adapters[kind].validate_json(json.dumps(value), strict=True)


def function(name: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


class Stream:
    """An open request. Iterating gives the JSON of its server-sent events; close() is a client that leaves."""

    def __init__(self, router: Router, path: str, body: Any, headers: Mapping[str, str] | None = None) -> None:
        self.connection = http.client.HTTPConnection(HOST, router.port, timeout=PATIENCE_S)
        self.connection.request("POST", path, json.dumps({"stream": True, **body}), dict(headers or {}))
        self.response = self.connection.getresponse()
        assert self.response.status == 200, self.response.read()
        assert self.response.headers["Content-Type"].startswith("text/event-stream")
        self.done = False

    def __iter__(self) -> Iterator[Any]:
        name = None
        while line := self.response.readline().decode():  # which fails on anything but UTF-8
            assert not self.done or line == "\n"
            self.done |= line == "data: [DONE]\n"
            if line.startswith("event: "):
                name = line[7:-1]
            elif line.startswith("data: ") and not self.done:
                event = json.loads(line[6:])
                assert name == event.get("type")
                yield event
        self.close()

    def close(self) -> None:
        self.response.close()
        self.connection.close()


def post(router: Router, path: str, body: Any, headers: Mapping[str, str] | None = None) -> Any:
    response = router.request("POST", path, body, headers)
    assert response.status == 200, response.text
    return response.json()


def chat_body(messages: Any, **fields: Any) -> dict[str, Any]:
    """Greedy, and without thinking unless the fields say otherwise. A string is one user message."""
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 400, **NO_THINKING, **fields}


# A reply that is known, and long enough to be interrupted.
COUNTING = chat_body("Count from 100 to 300.", max_tokens=2000, **USAGE)
COUNTED = ", ".join(map(str, range(100, 301))) + "."


def chat(router: Router, messages: Any, headers: Mapping[str, str] | None = None, **fields: Any) -> Any:
    reply = post(router, CHAT, chat_body(messages, **fields), headers)
    validate(ChatCompletion, reply)
    return reply


def content(reply: Any) -> str:
    return reply["choices"][0]["message"]["content"]


def cached(reply: Any) -> int:
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def summary(choice: Any) -> dict[str, Any]:
    """What must be the same whether a choice was streamed or not."""
    message = choice["message"]
    return {
        "content": message["content"] or "",
        "reasoning": message.get("reasoning_content", ""),
        "calls": [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", [])],
        "token_ids": choice.get("token_ids", []),
        "finish_reason": choice["finish_reason"],
    }


def join_chunks(chunks: list[Any], index: int = 0) -> dict[str, Any]:
    joined: dict[str, Any] = {"content": "", "reasoning": "", "calls": [], "token_ids": [], "finish_reason": None}
    for chunk in chunks:
        validate(ChatCompletionChunk, chunk)
    for choice in (choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index):
        assert joined["finish_reason"] is None
        joined["content"] += choice["delta"].get("content", "")
        joined["reasoning"] += choice["delta"].get("reasoning_content", "")
        joined["token_ids"] += choice.get("token_ids", [])
        joined["finish_reason"] = choice["finish_reason"]
        for call in choice["delta"].get("tool_calls", []):
            if "id" in call:
                joined["calls"].append([call["function"]["name"], ""])
            joined["calls"][call["index"]][1] += call["function"]["arguments"]
    return joined


def chat_both_ways(router: Router, messages: Any, **fields: Any) -> dict[str, Any]:
    """The summary of a reply, which its stream must join to."""
    whole = summary(chat(router, messages, return_token_ids=True, **fields)["choices"][0])
    stream = Stream(router, CHAT, chat_body(messages, return_token_ids=True, **fields))
    assert join_chunks(list(stream)) == whole and stream.done
    return whole


def status(router: Router, headers: Mapping[str, str] | None = None) -> Any:
    return router.request("GET", "/admin/status", headers=headers).json()


def wait_for_nodes(router: Router, count: int) -> None:
    wait_until(lambda: [node["state"] for node in status(router)["nodes"]].count("ready") == count, "the nodes")


def busy_node(router: Router) -> str:
    return wait_until(lambda: [node["name"] for node in status(router)["nodes"] if node["running"]], "a busy node")[0]


def metrics(router: Router, headers: Mapping[str, str] | None = None) -> dict[str, float]:
    """Samples by name and labels. Every line must be of Prometheus's text format, and no sample may come twice."""
    samples: dict[str, float] = {}
    for line in router.request("GET", "/metrics", headers=headers).text.splitlines():
        if not re.match(r"# (HELP|TYPE) baton_\w+ ", line):
            match = re.fullmatch(r'baton_(\w+(?:\{\w+="(?:[^"\\]|\\["\\n])*"\})?) (\S+)', line)
            assert match and match[1] not in samples, line
            samples[match[1]] = float(match[2])
    return samples
