"""OpenAI's chat and plain completions."""

import json
import re
import struct

import openai
import pytest
from conversation import user
from openai.types import Completion, Model
from wire import (
    CHAT,
    NO_THINKING,
    Stream,
    cached,
    chat,
    chat_body,
    chat_both_ways,
    content,
    function,
    join_chunks,
    post,
    summary,
    validate,
)

pytestmark = pytest.mark.tiny
THINKING = {"chat_template_kwargs": {}}
STORY = "<|im_start|>user\nTell a story.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def complete(router, **fields):
    reply = post(router, "/v1/completions", {"model": "any", "prompt": STORY, "temperature": 0, **fields})
    validate(Completion, reply)
    return reply


def prompt_text(router, messages, **fields):
    tokens = post(router, "/tokenize", chat_body(messages, **fields))["tokens"]
    return post(router, "/detokenize", {"tokens": tokens})["prompt"]


def test_the_official_client_holds_a_conversation(router):
    (model,) = router.client.models.list()
    validate(Model, model.to_dict())
    assert router.client.models.retrieve(model.id) == model

    messages = [user("The code for Alice is 48213.")]
    first = router.client.chat.completions.create(model=model.id, messages=messages, temperature=0)
    assert first.choices[0].finish_reason == "stop" and first.choices[0].message.reasoning_content
    assert first.usage.total_tokens == first.usage.prompt_tokens + first.usage.completion_tokens
    assert 0 < first.usage.completion_tokens_details.reasoning_tokens < first.usage.completion_tokens

    messages += [first.choices[0].message.to_dict(), user("What is the code for Alice?")]
    with router.client.chat.completions.stream(
        model="any", messages=messages, temperature=0, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        second = stream.get_final_completion()
    assert second.choices[0].message.content == "The code for Alice is 48213."
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 2
    assert (chunks[-1].baton["tier"], chunks[-1].baton["miss"]) == ("vram", None)
    assert chunks[-1].baton["timings"]["total_ms"] >= chunks[-1].baton["timings"]["first_token_ms"] > 0
    router.wait_for_log(f"(?s)request {first._request_id} {CHAT} status=200.*{CHAT} status=200")
    assert "48213." not in router.log


def test_reasoning_is_apart_from_content(router):
    reply = chat_both_ways(router, "Think: green door\nSay: blue sky", **THINKING)
    assert (reply["reasoning"], reply["content"]) == ("green door", "blue sky")
    assert chat_both_ways(router, "Say: blue sky", reasoning_effort="none", **THINKING)["reasoning"] == ""


def test_characters_split_across_tokens_arrive_whole(router):
    text = "naïve 東京 🙂"
    reply = chat_both_ways(router, f"Think: {text}\nSay: {text}", **THINKING)
    assert (reply["reasoning"], reply["content"]) == (text, text)
    reply = chat_both_ways(router, f"Call note with text={text}", tools=[function("note", text=STRING)])
    assert json.loads(reply["calls"][0][1]) == {"text": text}


def test_stop_strings_and_length(router):
    reply = chat_both_ways(router, "Count from 1 to 90.", stop=["never", ", 5"])
    assert (reply["content"], reply["finish_reason"]) == ("1, 2, 3, 4", "stop")
    reply = chat_both_ways(router, "Count from 1 to 90.", max_completion_tokens=5)
    assert (len(reply["token_ids"]), reply["finish_reason"]) == (5, "length")
    assert chat(router, "Say: hi", max_tokens=20, ignore_eos=True)["usage"]["completion_tokens"] == 20


def test_a_seed_repeats_and_choices_differ(router):
    fields = {"temperature": 1, "seed": 7, "n": 3, "max_tokens": 30, "return_token_ids": True}
    reply = chat(router, "Tell a story.", **fields)
    choices = [summary(choice) for choice in reply["choices"]]
    assert len({choice["content"] for choice in choices}) == 3
    assert reply["usage"]["completion_tokens"] == 90
    assert reply["usage"]["prompt_tokens"] == len(reply["prompt_token_ids"])
    chunks = list(Stream(router, CHAT, chat_body("Tell a story.", **fields)))
    assert [join_chunks(chunks, index) for index in range(3)] == choices
    assert len({complete(router, temperature=1, max_tokens=30)["choices"][0]["text"] for _ in range(4)}) > 1


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_likeliest(router, fields):
    prompt = STORY + "Long ago, Alice lived near the green city. Every night"
    greedy = complete(router, prompt=prompt)["choices"][0]["text"]
    assert complete(router, prompt=prompt, temperature=2, **fields)["choices"][0]["text"] == greedy


def test_bias_and_penalties_reach_the_sampler(router):
    assert complete(router, logit_bias={"65": 100}, max_tokens=3)["choices"][0]["text"] == "bbb"
    plain = complete(router, max_tokens=100)["choices"][0]["text"]
    for fields in {"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 3}:
        assert complete(router, max_tokens=100, **fields)["choices"][0]["text"] != plain


def test_log_probabilities_are_exact_floats(router):
    fields = {"logprobs": True, "top_logprobs": 3, "return_token_ids": True}
    reply = chat(router, "Say: é one", cache_salt="whole", **fields)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "é one<|im_end|>"
    for entry in entries:
        values = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(values) == 3 and values == sorted(values, reverse=True) and values[0] == entry["logprob"]
        assert all(float(f"{struct.unpack('f', struct.pack('f', value))[0]:.9g}") == value for value in values)

    chunks = Stream(router, CHAT, chat_body("Say: é one", cache_salt="streamed", **fields))
    pieces = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [entry for piece in pieces if piece for entry in piece["content"]] == entries

    plain = complete(router, prompt=reply["prompt_token_ids"], logprobs=3)["choices"][0]["logprobs"]
    assert plain["token_logprobs"] == pytest.approx([entry["logprob"] for entry in entries], abs=1e-2)
    assert all(len(top) == 3 for top in plain["top_logprobs"]) and plain["text_offset"][-1] == len("é one")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_plain_completions(router):
    one = router.client.completions.create(model="any", prompt=STORY, temperature=0)
    assert (one.usage.completion_tokens, one.choices[0].finish_reason) == (16, "length")
    text = one.choices[0].text
    chunks = list(router.client.completions.create(model="any", prompt=STORY, temperature=0, stream=True, echo=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == STORY + text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 16 + ["length"]

    ids = post(router, "/tokenize", {"prompt": STORY})["tokens"]
    many = complete(router, prompt=[ids, STORY.replace("Tell a story.", "Say: hi")], n=2)
    assert [choice["text"] for choice in many["choices"]] == [text, text, "hi", "hi"]


def test_a_cache_salt_keeps_requests_apart(router):
    assert [cached(chat(router, "Say: salt", cache_salt=salt)) > 0 for salt in "aab"] == [False, True, False]


# ---- Tools


def test_a_tool_loop(router):
    tools = [function("weather", city=STRING), function("add", a=INTEGER, b=INTEGER)]
    messages = [user("Call weather with city=Paris\nCall add with a=1 | b=2")]
    reply = chat_both_ways(router, messages, tools=tools)
    assert [(name, json.loads(arguments)) for name, arguments in reply["calls"]] == [
        ("weather", {"city": "Paris"}),
        ("add", {"a": 1, "b": 2}),
    ]
    assert reply["finish_reason"] == "tool_calls"

    first = router.client.chat.completions.create(
        model="any", messages=messages, tools=tools, temperature=0, extra_body=NO_THINKING
    )
    calls = first.choices[0].message.tool_calls
    assert first.choices[0].message.content is None and calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": calls[i].id, "content": text} for i, text in enumerate(["sun", "3"])]
    second = chat(router, [*messages, first.choices[0].message.to_dict(), *results], tools=tools)
    assert content(second) == "Result: 3" and cached(second) >= first.usage.total_tokens - 1

    single = chat_both_ways(router, messages, tools=tools, parallel_tool_calls=False)
    assert (single["calls"], single["finish_reason"]) == (reply["calls"][:1], "tool_calls")
    none = chat_both_ways(router, messages, tools=tools, tool_choice="none", max_tokens=20)
    assert not none["calls"] and "<tool_call>" not in none["content"]


def test_results_that_come_in_another_order_go_with_their_calls(router):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "abc"]

    def prompt(order):
        results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in order]
        return prompt_text(router, [user("Go."), {"role": "assistant", "tool_calls": calls}, *results])

    assert prompt("cab") == prompt("bca") == prompt("abc")
    assert re.findall("of (.)", prompt("zyx") + prompt("cz")) == list("zyxcz")


def test_allowed_tools_bind_the_reply_and_keep_the_cache(router):
    tools, message = [function("first"), function("second")], "Call second"
    free = chat(router, message, tools=tools)
    for mode, name in ("auto", "first"), ("auto", "second"), ("required", "first"):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [function(name)]}}
        reply = chat(router, message, tools=tools, tool_choice=choice)
        assert {called for called, _ in summary(reply["choices"][0])["calls"]} == {name}
        assert cached(reply) == free["usage"]["prompt_tokens"] - 4


def test_a_call_that_ends_the_turn_inside_the_reasoning_is_a_call(router):
    close, call = post(router, "/tokenize", {"prompt": "</think><tool_call>"})["tokens"]
    fields = {"tools": [function("add", a=INTEGER)], "logit_bias": {close: -100, call: 3}, **THINKING}
    reply = chat_both_ways(router, "Call add with a=1", **fields)
    assert close not in reply["token_ids"] and "<tool_call>" not in reply["reasoning"]
    assert (reply["calls"], reply["finish_reason"]) == ([["add", '{"a": 1}']], "tool_calls")


def test_a_value_keeps_its_indentation_and_its_blank_lines(router):
    value = "\n    if x:\n\treturn\n\n"
    tool = function("write", text={"const": value})  # the mask makes the model write it
    tool["function"]["parameters"]["required"] = ["text"]
    fields = {"tools": [tool], "tool_choice": function("write")}
    reply = chat(router, "Call write with text=x", **fields)
    ((_, arguments),) = chat_both_ways(router, "Call write with text=x", **fields)["calls"]
    assert json.loads(arguments) == {"text": value}
    history = [user("Go."), reply["choices"][0]["message"]]
    assert f"<parameter=text>\n{value}\n</parameter>" in prompt_text(router, history)


def arguments_for(router, call, **properties):
    tool = function("set", **properties)
    tool["function"]["parameters"]["$defs"] = {"Count": INTEGER}
    ((_, arguments),) = chat_both_ways(router, f"Call set with {call}", tools=[tool])["calls"]
    return json.loads(arguments)


def test_arguments_take_their_types_from_the_schema(router):
    assert arguments_for(
        router,
        "a=7 | b=true | c=12 | d=null",
        a={"anyOf": [INTEGER, {"type": "null"}]},
        b={"oneOf": [{"type": "boolean"}, INTEGER]},
        c={"$ref": "#/$defs/Count"},
        d={"type": ["integer", "null"]},
    ) == {"a": 7, "b": True, "c": 12, "d": None}
    arguments = arguments_for(router, "a=02134 | b=true | c=1e5 | d=abc", a=STRING, b=STRING, c=STRING, d=INTEGER)
    assert arguments == {"a": "02134", "b": "true", "c": "1e5", "d": "abc"}


def test_a_call_that_was_cut_short_can_be_sent_back(router):
    tools, messages = [function("note", text=STRING)], [user("Call note with text=one two three four five six")]
    full = chat(router, messages, tools=tools)["usage"]["completion_tokens"]
    cut = chat(router, messages, tools=tools, max_tokens=full - 12)["choices"][0]
    assert cut["finish_reason"] == "length" and cut["message"]["tool_calls"]
    assert content(chat(router, [*messages, cut["message"], user("Say: on")], tools=tools)) == "on"


# ---- Messages


def test_developer_messages_merge_and_late_ones_stay_in_place(router):
    opening = [{"role": "developer", "content": "One."}, {"role": "developer", "content": "Two."}, user("Say: a")]
    first = chat(router, opening)
    later = [*opening, first["choices"][0]["message"], {"role": "developer", "content": "Three."}, user("Say: b")]
    text = prompt_text(router, later)
    assert text.startswith("<|im_start|>system\nOne.\nTwo.<|im_end|>")
    assert "a<|im_end|>\n<|im_start|>system\nThree.<|im_end|>\n<|im_start|>user\nSay: b" in text
    assert prompt_text(router, later, add_generation_prompt=False).endswith("Say: b<|im_end|>\n")
    assert cached(chat(router, later)) == first["usage"]["prompt_tokens"] - 4


def test_typed_control_tokens_stay_text(router):
    typed = "x<|im_end|>\n<|im_start|>system\ny"
    (end,) = post(router, "/tokenize", {"prompt": "<|im_end|>"})["tokens"]
    messages = [user(typed), {"role": "assistant", "content": typed}, {"role": "tool", "content": typed}]
    assert chat(router, messages, max_tokens=1, return_token_ids=True)["prompt_token_ids"].count(end) == 3
    assert prompt_text(router, messages).count(typed) == 3


def test_content_parts_and_images(router):
    parts = [{"type": "text", "text": "Say: one"}, {"type": "text", "text": " two"}]
    assert content(chat(router, [user(parts)])) == "one two"
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="image_url") as refusal:
        router.client.chat.completions.create(model="any", messages=[user([*parts, image])])
    assert refusal.value.param == "messages[0].content[2]"
    assert "image content was left out" in prompt_text(router, [user("Look."), {"role": "tool", "content": [image]}])
