"""OpenAI's Responses."""

import json

import openai
import pytest
from cluster import repeated, wait_until
from conversation import user
from openai.types.responses import Response, ResponseStreamEvent
from wire import NO_THINKING, Stream, post, validate

pytestmark = pytest.mark.tiny
PATH = "/v1/responses"
ADD = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}


def outline(response):
    items = [{key: value for key, value in item.items() if "id" not in key} for item in response["output"]]
    return items, response["status"], response["usage"]["total_tokens"]


def ask(router, items, **fields):
    """Asks in every way, checks that all are valid and agree, and returns the first reply."""
    request = {"model": "any", "input": items, "temperature": 0, "max_output_tokens": 200, **fields}
    whole = post(router, PATH, request)
    validate(Response, whole)
    events = list(Stream(router, PATH, request))
    for number, event in enumerate(events):
        validate(ResponseStreamEvent, event)
        assert event["sequence_number"] == number
    assert outline(events[-1]["response"]) == outline(whole)
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == events[-1][
        "response"
    ]["output"]
    for index, item in enumerate(whole["output"]):
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in events if event.get("output_index") == index) == text
    return whole


def test_reasoning_and_text(router):
    reasoning, message = ask(router, "Think: green door\nSay: blue sky", instructions="Be brief.")["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("green door", "blue sky")
    with router.client.responses.stream(model="any", input="Say: blue sky", temperature=0) as stream:
        assert stream.get_final_response().output_text == "blue sky"
    cut = ask(router, "Count from 1 to 90.", max_output_tokens=5, reasoning={"effort": "none"})
    assert (cut["status"], cut["output"][0]["status"]) == ("incomplete", "incomplete")


@pytest.mark.parametrize("store", [True, False])
def test_a_tool_loop_hits_the_cache(router, store):
    items = [user("Call add with a=41")]
    first = ask(router, items, tools=[ADD, {"type": "web_search"}], store=store)
    call = first["output"][-1]
    assert (call["name"], json.loads(call["arguments"]), first["store"]) == ("add", {"a": 41}, store)
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "42"}
    if store:
        second = ask(router, [result], tools=[ADD], previous_response_id=first["id"])
    else:
        second = ask(router, [*items, *first["output"], result], tools=[ADD])
        assert router.request("GET", f"{PATH}/{first['id']}").status == 404
    assert second["output"][-1]["content"][0]["text"] == "Result: 42"
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1


def test_namespaces_and_custom_tools(router):
    def space(name, *tools):
        return {"type": "namespace", "name": name, "description": "", "tools": tools}

    def calls(prompt, tools):
        output = ask(router, prompt, tools=tools, **NO_THINKING)["output"]
        return [(item.get("namespace"), item["name"], item.get("input")) for item in output]

    assert calls("Call add with a=1", [space("math", ADD)]) == [("math", "add", None)]
    assert calls("Call add\nCall math__add", [space("math", ADD), ADD]) == [(None, "add", None), ("math", "add", None)]
    patch = {"type": "custom", "name": "patch"}
    assert calls('Call patch with input=say "12"', [patch]) == [(None, "patch", 'say "12"')]


def test_responses_outlive_every_process_for_their_tenant_alone(cluster, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("ann ann-key\nbob bob-key\n")
    store, node = cluster.store(), cluster.node()
    router = cluster.router("--api-keys", keys, nodes=[node], stores=[store])
    ann = router.client.with_options(api_key="ann-key").responses
    first = ann.create(model="any", input="The code for Alice is 48213.", temperature=0)
    second = ann.create(model="any", input="Say: hi", previous_response_id=first.id, temperature=0)
    for daemon in router, node, store:
        daemon.kill()
    store.start()
    router = cluster.router("--api-keys", keys, nodes=[cluster.node()], stores=[store])
    ann, bob = (router.client.with_options(api_key=key).responses for key in ("ann-key", "bob-key"))

    assert ann.retrieve(first.id) == first
    for attempt in bob.retrieve, bob.delete, lambda id: bob.create(model="any", input="x", previous_response_id=id):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    ann.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        ann.retrieve(first.id)
    third = ann.create(model="any", input="What is the code for Alice?", previous_response_id=second.id, temperature=0)
    assert third.output_text == "The code for Alice is 48213."

    store.kill()
    unkept = ann.create(model="any", input="Say: hi", temperature=0)
    assert (unkept.output_text, unkept.store) == ("hi", False)
    with pytest.raises(openai.InternalServerError, match="cannot be read"):
        ann.retrieve(second.id)


def test_removing_a_tenant_erases_its_responses_and_nothing_else_does(cluster, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("ann ann-key\nbob bob-key\n")
    stores = [cluster.store(), cluster.store()]
    places = repeated("--store", stores)
    router = cluster.router("--api-keys", keys, nodes=[cluster.node()], stores=stores)
    ann, bob = ({"Authorization": f"Bearer {name}-key"} for name in ("ann", "bob"))

    def make(who):
        return post(router, PATH, {"input": "Say: hi", "max_output_tokens": 1}, who)["id"]

    def status(id, who):
        return router.request("GET", f"{PATH}/{id}", headers=who).status

    erased, others = make(ann), make(bob)
    assert "2 copies" in cluster.run("cache", "rm", "--tenant", "ann", "--dry-run", *places).stderr
    for choice in ["--all"], ["--tenant", "ann", "--keep-responses"], ["--tenant", "ann", "--older-than", "1ms"]:
        cluster.run("cache", "rm", *choice, *places)
    assert status(erased, ann) == 200

    stores[1].kill()  # it misses the removal, and is told by the router
    assert cluster.report("cache", "rm", "--tenant", "ann", *places[:2])["responses"] == 1
    later = make(ann)
    stores[1].start()
    wait_until(lambda: not cluster.run("cache", "rm", "--tenant", "ann", "--dry-run", *places[2:]).stderr, "its turn")
    assert [status(erased, ann), status(later, ann), status(others, bob)] == [404, 200, 200]


def test_text_after_a_call_stays_in_its_turn(router):
    call = {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"}
    text, result = {"role": "assistant", "content": "Wait."}, {"type": "function_call_output", "output": "3"}
    bodies = [{"input": [user("Go."), *turn, result], "max_output_tokens": 1} for turn in ([text, call], [call, text])]
    first, second = (post(router, PATH, body)["usage"]["input_tokens"] for body in bodies)
    assert first == second


def test_what_cannot_be_done_is_refused_and_not_answered_emptily(router):
    responses = router.client.responses
    made = responses.create(model="any", input="Say: hi", max_output_tokens=1)
    with pytest.raises(openai.BadRequestError, match="stream"):
        responses.retrieve(made.id, stream=True)
    with pytest.raises(openai.NotFoundError, match="no endpoint"):
        responses.input_items.list(made.id)
    with pytest.raises(openai.BadRequestError, match="include"):
        responses.create(model="any", input="Say: hi", include=["message.output_text.logprobs"])


def test_verify_finds_a_damaged_response_and_a_read_restores_it(cluster, tmp_path):
    stores = [cluster.store(directory=tmp_path / name) for name in "ab"]
    router = cluster.router(nodes=[cluster.node()], stores=stores)
    made = router.client.responses.create(model="any", input="Say: hi", max_output_tokens=1)
    with (tmp_path / "a/responses.mdb").open("r+b") as file:
        file.seek(file.read().index(b"\x28\xb5\x2f\xfd"))  # where its zstd frame starts
        file.write(b"x")

    def damaged(*options, status):
        report = cluster.run("cache", "verify", *options, "--store", stores[0].url, "--json", status=status)
        return json.loads(report.stdout)[0]["damaged_responses"]

    assert [damaged(status=1), damaged("--repair", status=0), damaged(status=0)] == [1, 1, 0]
    assert router.client.responses.retrieve(made.id) == made
    stores[1].kill()
    assert router.client.responses.retrieve(made.id) == made


def test_an_overlong_prompt_gets_the_code_that_agents_compact_on(router):
    request = {"input": "\x01" * 270_000}
    error = router.request("POST", PATH, request).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    last = list(Stream(router, PATH, request))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
