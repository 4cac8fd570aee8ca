"""Anthropic's Messages."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from conversation import user
from wire import Stream, post, validate

pytestmark = pytest.mark.tiny
PATH = "/v1/messages"
TOOLS = [{"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def router(module_cluster):
    return module_cluster.router(nodes=[module_cluster.node("--ctx", 2048)])


@pytest.fixture(scope="module")
def client(router):
    with anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0) as client:
        yield client


def outline(message):
    blocks = [block.model_dump(exclude={"id", "signature"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


@pytest.fixture
def ask(router, client):
    """Asks in every way, checks that all are valid and agree, and returns the first reply."""

    def ask(messages, **fields):
        request = {"model": "any", "max_tokens": 200, "messages": messages, **fields}
        whole = client.messages.create(**request, extra_body={"temperature": 0})
        with client.messages.stream(**request, extra_body={"temperature": 0}) as stream:
            assert outline(stream.get_final_message()) == outline(whole)
        validate(Message, post(router, PATH, request | {"temperature": 0}))
        for event in Stream(router, PATH, request | {"temperature": 0}):
            validate(RawMessageStreamEvent, event)
        return whole

    return ask


def test_text_thinking_and_stops(ask):
    assert outline(ask([user("Say: hello")]))[:2] == ([{"type": "text", "text": "hello"}], "end_turn")
    thought = ask([user("Think: green door\nSay: blue sky")], thinking=THINKING)
    assert (thought.content[0].thinking, thought.content[1].text) == ("green door", "blue sky")
    stopped = ask([user("Count from 1 to 90.")], stop_sequences=["x", ", 4"])
    assert outline(stopped)[:3] == ([{"type": "text", "text": "1, 2, 3"}], "stop_sequence", ", 4")
    assert ask([user("Count from 1 to 90.")], max_tokens=3).stop_reason == "max_tokens"


def test_a_final_assistant_message_is_continued(ask):
    assert ask([user("Count from 1 to 5."), {"role": "assistant", "content": "1, 2,"}]).content[0].text == " 3, 4, 5."


def test_a_tool_loop_hits_the_cache(ask, client):
    messages = [user("Call add with a=41")]
    first = ask(messages, tools=TOOLS, thinking=THINKING)
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "add", {"a": 41})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "42"}]}
    messages += [{"role": "assistant", "content": [block.to_dict() for block in first.content]}, user([result])]
    second = ask(messages, tools=TOOLS, thinking=THINKING)
    assert second.content[-1].text == "Result: 42"
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.output_tokens - 1
    count = client.messages.count_tokens(model="any", messages=messages, tools=TOOLS, thinking=THINKING)
    assert count.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens

    result["content"].append(IMAGE)
    assert client.messages.create(model="any", max_tokens=1, messages=messages, tools=TOOLS).usage.input_tokens > 0


def test_a_deferred_tool_is_defined_once_where_it_is_loaded_and_the_cache_holds(ask, client):
    def count(messages, tools):
        return client.messages.count_tokens(model="any", messages=messages, tools=tools).input_tokens

    def loading(*names):
        call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
        found = [{"type": "tool_reference", "tool_name": name} for name in names]
        result = {"type": "tool_result", "tool_use_id": "a", "content": found}
        return [*opening, {"role": "assistant", "content": [call]}, user([result])]

    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [TOOLS[0] | {"defer_loading": True}, search]
    opening = [user("Call search")]
    before = count(opening, [search])
    assert count(opening, tools) == before
    ask(opening, tools=[search])

    messages = [*loading("add"), user("Call add with a=41")]
    usage = client.messages.create(model="any", max_tokens=1, messages=messages, tools=tools).usage
    assert usage.cache_read_input_tokens >= before - 4
    assert ask(messages, tools=tools).content[-1].input == {"a": 41}

    definition = count(opening, [*TOOLS, search]) - before
    assert count(loading("add"), tools) - count(loading("add"), [search]) >= definition
    assert count(loading("add", "add"), tools) - count(loading("add"), tools) < definition / 4


def test_documents_and_search_results_that_are_text_are_read(client):
    fact, question = "The code for Alice is 48213.", {"type": "text", "text": "What is the code for Alice?"}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": fact}}
    found = {"type": "search_result", "source": "notes", "title": "Codes", "content": [{"type": "text", "text": fact}]}
    for block in document, {"type": "tool_result", "tool_use_id": "a", "content": [found]}:
        request = {"model": "any", "max_tokens": 40, "messages": [user([block, question])]}
        assert client.messages.create(**request, extra_body={"temperature": 0}).content[0].text == fact


def test_the_billing_header_is_dropped_only_from_the_system_prompt(client):
    def header(number):
        return {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={number};"}

    def usage(system, content):
        return client.messages.create(model="any", max_tokens=1, system=system, messages=[user(content)]).usage

    rules = {"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}}
    first, second = usage([header(1), rules], "Say: hi"), usage([header(2), rules], "Say: hi")
    assert second.cache_read_input_tokens == first.input_tokens - 4
    kept = usage([rules], [header(1), {"type": "text", "text": "Say: hi"}])
    assert kept.input_tokens + kept.cache_read_input_tokens > first.input_tokens + 10


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [user("word " * 3000)]}, r"prompt is too long: \d+ tokens > 2047 maximum"),
        ({"messages": [user([IMAGE])]}, "image"),
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    ],
)
def test_errors_have_anthropics_shape(client, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
        client.messages.create(model="any", max_tokens=5, messages=[user("hi")], extra_body=fields)
    validate(ErrorResponse, refusal.value.body)
