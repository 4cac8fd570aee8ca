"""JSON output and forced or strict calls, through the official clients. The tiny model was taught none of them."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from conversation import user
from pydantic import BaseModel, Field
from wire import CHAT, chat, chat_body, chat_both_ways, content, function

pytestmark = pytest.mark.tiny
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=1, le=20)


class Owner(BaseModel):
    name: str = Field(max_length=8)
    pets: list[Pet] = Field(min_length=1, max_length=2)
    note: bool | None


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.fixture(scope="module")
def router(module_cluster):
    return module_cluster.router(nodes=[module_cluster.node("--ctx", 2048)])


@pytest.mark.parametrize("thinks", [False, True])
def test_a_schema_binds_the_content_and_not_the_reasoning(router, thinks):
    reply = router.client.chat.completions.parse(
        model="any",
        messages=[user("Think: not {JSON\nSay: hello")],
        response_format=Owner,
        temperature=0,
        max_tokens=600,
        extra_body={"chat_template_kwargs": {"enable_thinking": thinks}},
    ).choices[0]
    assert isinstance(reply.message.parsed, Owner) and reply.finish_reason == "stop"
    assert getattr(reply.message, "reasoning_content", None) == ("not {JSON" if thinks else None)


def test_every_sampled_choice_is_valid(router):
    reply = chat(router, "Tell a story.", response_format=json_format(Owner.model_json_schema()), n=6, temperature=2)
    owners = {Owner.model_validate_json(choice["message"]["content"]).model_dump_json() for choice in reply["choices"]}
    assert len(owners) > 1


def test_json_that_the_model_wants_to_write_is_not_changed(router):
    text = '{"a": [1, 2.5, null], "b": "你好 x"}'
    assert chat_both_ways(router, f"Say: {text}", response_format={"type": "json_object"})["content"] == text


def test_forced_calls(router):
    tools = [function("first", n={"type": "integer", "minimum": 3, "maximum": 5}), function("second")]
    tools[0]["function"]["parameters"]["required"] = ["n"]
    assert chat_both_ways(router, "Say: no call", tools=tools, tool_choice="required")["calls"]
    named = {"type": "function", "function": {"name": "first"}}
    reply = chat_both_ways(router, "Call second\nCall second", tools=tools, tool_choice=named, **THINKING)
    ((name, arguments),) = reply["calls"]
    assert name == "first" and 3 <= json.loads(arguments)["n"] <= 5 and not reply["content"]


def test_a_strict_tool_leaves_the_choice_to_the_model(router):
    tools = [openai.pydantic_function_tool(Pet, name="pet")]
    assert content(chat(router, "Say: no call", tools=tools)) == "no call"
    assert chat_both_ways(router, "Call pet with kind=dog | age=7", tools=tools)["calls"] == [
        ["pet", '{"kind": "dog", "age": 7}']
    ]
    calls = chat_both_ways(router, "Call pet with kind=bird | age=99", tools=tools)["calls"]
    assert calls
    for _, arguments in calls:
        Pet.model_validate_json(arguments)


def test_drafts_go_on_in_reasoning_and_in_values_and_change_nothing(cluster):
    words = "the quick brown fox jumps over the lazy dog and then it runs back home again"
    requests = [
        (f"Think: {words}\nSay: 5", {"response_format": json_format({"enum": [5]}), **THINKING}),
        (f"Call note with a={words}", {"tools": [function("note", a={"type": "string"})], "tool_choice": "required"}),
    ]
    plain, drafting = (cluster.router(nodes=[cluster.node("--draft", drafts)]) for drafts in (0, 3))
    for message, fields in requests:
        replies = [chat(router, message, return_token_ids=True, **fields) for router in (plain, drafting)]
        assert replies[0]["choices"][0]["token_ids"] == replies[1]["choices"][0]["token_ids"]
        assert replies[1]["baton"]["accepted_tokens"] > 0


def test_drafts_go_on_in_keys_numbers_and_punctuation(cluster):
    value = {"one": 12, "two": [3, 45, 678], "last": 90}
    number = {"type": "integer"}
    properties = {"one": number, "two": {"type": "array", "items": number}, "last": number}
    wanted = json_format({"type": "object", "properties": properties, "required": list(properties)})
    plain, drafting = (cluster.router(nodes=[cluster.node("--draft", drafts)]) for drafts in (0, 3))
    reply = chat(drafting, f"Say: {json.dumps(value)}", response_format=wanted)
    assert content(reply) == json.dumps(value)
    assert reply["baton"]["accepted_tokens"] > 0.8 * reply["baton"]["drafted_tokens"] > 0

    # Here the model wants something else, so many drafts break the schema.
    fields = {"response_format": json_format(Owner.model_json_schema()), "n": 4, "seed": 1, "temperature": 1.5}
    replies = [chat(router, "Tell a story.", presence_penalty=0.5, **fields) for router in (plain, drafting)]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert 0 < replies[1]["baton"]["accepted_tokens"] < replies[1]["baton"]["drafted_tokens"]


def test_the_other_protocols(router):
    schema = Pet.model_json_schema()
    with anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0) as client:
        request = {"model": "any", "max_tokens": 300, "messages": [user("Say: hi")]}
        message = client.messages.create(**request, output_config={"format": {"type": "json_schema", "schema": schema}})
        Pet.model_validate_json(message.content[0].text)
        tools, choice = [{"name": "pet", "input_schema": schema}], {"type": "tool", "name": "pet"}
        Pet.model_validate(client.messages.create(**request, tools=tools, tool_choice=choice).content[0].input)
    response = router.client.responses.parse(model="any", input="Say: hi", text_format=Pet, temperature=0)
    assert isinstance(response.output_parsed, Pet)


def test_refusals(router):
    def refusal(messages="Say: hi", **fields):
        response = router.request("POST", CHAT, chat_body(messages, **fields))
        assert response.status == 400
        return response.json()["error"]["message"]

    assert '"multipleOf"' in refusal(response_format=json_format({"multipleOf": 3}))
    assert "the limit is" in refusal(response_format=json_format({"title": "x" * (1 << 20)}))
    begun = [user("Hi"), {"role": "assistant", "content": "{"}]
    assert "continued" in refusal(begun, continue_final_message=True, response_format={"type": "json_object"})


def test_a_schema_that_is_too_ambiguous_fails_only_its_request(router):
    twins = [{"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": count} for count in (2, 3)]
    bracket = router.request("POST", "/tokenize", {"prompt": "["}).json()["tokens"][0]
    body = chat_body("Hi", response_format=json_format({"anyOf": [*twins, {"const": 0}]}), logit_bias={bracket: 100})
    assert "schema could not be enforced" in router.request("POST", CHAT, body).json()["error"]["message"]
    assert content(chat(router, "Say: alive")) == "alive"
