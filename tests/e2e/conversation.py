"""Chats and completions as the cache tests hold them: greedy, with every token and log-probability kept."""

import random
import re
from dataclasses import dataclass
from typing import Any, cast

from cluster import Cluster, Daemon, Router

DEBUG = ("--log-level", "debug")
EAGER = ("--cache-min", 0, "--fetch", "always", *DEBUG)  # so that short prompts go through the store
WORDS = "the cat sat on a mat and then went to see an old friend in town".split()

Message = dict[str, Any]


@dataclass
class Reply:
    message: Message  # as a client sends it back
    tokens: list[int]
    logprobs: list[float]
    prompt_tokens: int
    cached: int
    node: str
    tier: str
    miss: str | None

    @property
    def text(self) -> str:
        return str(self.message["content"])

    @property
    def bits(self) -> tuple[list[int], list[float]]:
        return self.tokens, self.logprobs


def _reply(body: Any, message: Message, logprobs: list[float]) -> Reply:
    usage, baton = body["usage"], body["baton"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    tokens = body["choices"][0]["token_ids"]
    assert tokens and logprobs
    return Reply(message, tokens, logprobs, usage["prompt_tokens"], cached, baton["node"], baton["tier"], baton["miss"])


def chat(router: Router, messages: list[Message], thinking: bool = False, max_tokens: int = 40, **extra: Any) -> Reply:
    """Through the official client."""
    template = {"enable_thinking": thinking, **extra.pop("chat_template_kwargs", {})}
    body = router.client.chat.completions.create(
        model="any",
        messages=cast(Any, messages),
        temperature=0,
        max_tokens=max_tokens,
        logprobs=True,
        top_logprobs=3,
        extra_body={"return_token_ids": True, "chat_template_kwargs": template, **extra},
    ).model_dump()
    choice = body["choices"][0]
    message = {key: value for key, value in choice["message"].items() if value} | {
        "content": choice["message"]["content"] or ""
    }
    return _reply(
        body, message, [top["logprob"] for step in choice["logprobs"]["content"] for top in step["top_logprobs"]]
    )


def complete(router: Router, prompt: list[int], max_tokens: int = 4, **extra: Any) -> Reply:
    request = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    response = router.request("POST", "/v1/completions", request | {"model": "any", "return_token_ids": True} | extra)
    assert response.status == 200, response.text
    body = response.json()
    choice = body["choices"][0]
    return _reply(body, {"content": choice["text"]}, choice["logprobs"]["token_logprobs"])


def user(content: Any) -> Message:
    return {"role": "user", "content": content}


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def filler(words: int, seed: object = 0) -> str:
    draw = random.Random(str(seed))
    return "\n".join(" ".join(draw.choices(WORDS, k=min(10, words - done))) + "." for done in range(0, words, 10))


def least_memory(cluster: Cluster, slots: int = 1, context: int = 256) -> list[object]:
    """Options that leave a node no more than it says it needs."""
    options = ["--slots", slots, "--ctx", context]
    refused = cluster.node(*options, "--vram", "1M", wait=False)
    assert refused.wait_exit() == 1
    needed = re.search(r"too little memory.* ([\d.]+) MiB is needed", refused.log)
    assert needed, refused.log
    return [*options, "--vram", int((float(needed[1]) + 0.1) * 2**20)]


def stored(node: Daemon) -> list[int]:
    """The positions of the checkpoints that a store has acknowledged to a node with DEBUG."""
    return [int(position) for position in re.findall(r"stored a checkpoint of (\d+) tokens", node.log)]


def wait_stored(node: Daemon, position: int) -> None:
    node.wait_for(lambda: position in stored(node), f"the checkpoint at {position}")
