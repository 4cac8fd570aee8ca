"""Token masks, by walking through them: at random, which must give valid JSON, and along valid JSON."""

import datetime
import enum
import functools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, HttpUrl

jsonschema = pytest.importorskip("jsonschema")

END = "<|im_end|>"
PHRASES = ['"', "]", "}", ",", "\n</parameter>\n", "</function>\n</tool_call>", "<tool_call>", "</think>", END]
PHRASES += ["</parameter>", "\\u", "\\ud83d", "0", "9", '."']
CONTENT, CALL, ARGUMENTS = 1, 2, 3


class Colour(enum.Enum):
    RED = "red"
    REDDISH = 'red "ish" é'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour | None = None


class Tree(BaseModel):
    name: str = Field(min_length=1, max_length=20)
    children: list["Tree"] = Field(default=[], max_length=2)


class Record(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    score: float = Field(gt=0, le=1)
    tree: Tree | None = None
    pair: tuple[int, bool]
    counts: dict[str, int] = {}
    code: str = Field(pattern=r"^[a-z]+$", min_length=2, max_length=5)
    anything: object = None


class Formats(BaseModel):
    day: datetime.date
    time: datetime.time
    moment: datetime.datetime
    span: datetime.timedelta
    key: uuid.UUID
    link: HttpUrl
    handle: str = Field(pattern=r"^[a-z]+(-[a-z]+)*$", max_length=12)


RECORD = Record(
    pet=Dog(kind="dog", colour=Colour.REDDISH),
    score=0.25,
    tree=Tree(name='a"\\\n🙂', children=[Tree(name="你好")]),
    pair=(-3, True),
    counts={"x": 1, "": 2},
    code="abc",
    anything=[{"a": [1.5e-7, None]}, "</b>"],
).model_dump(mode="json")

# In the manner of Zod and of draft 7.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        "tags": {"type": "object", "propertyNames": {"enum": ["a"]}, "required": ["a"], "additionalProperties": {}},
        "same": {"$ref": "#/properties/n"},
        "tuple": {"type": "array", "items": [{"type": ["string", "null"]}, {"const": 5}], "additionalItems": False},
        "url": {"allOf": [{"type": "string", "pattern": "^https://"}], "description": "x"},
        "self": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["n", "tags"],
    "additionalProperties": False,
}
ZOD_VALUE = {"n": 2**53 - 1, "tags": {"a": 1}, "tuple": [None, 5], "url": "https://é", "self": None}


def tool(parameters, name="f", strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def content_of(reply):
    return "".join(text for kind, text in reply["events"] if kind == CONTENT)


def calls_of(reply):
    calls = []
    for kind, text in reply["events"]:
        if kind == CALL:
            calls.append([text, ""])
        elif kind == ARGUMENTS:
            calls[-1][1] += text
    return [(name, json.loads(arguments)) for name, arguments in calls]


@functools.cache
def random_wishes(ask, seed):
    """The phrases are what ends things. A wish of -1 is for any token."""
    phrases = [ask(encode=phrase)["ids"] for phrase in PHRASES] + [[-1]] * 6
    return [token for phrase in random.Random(seed).choices(phrases, k=1500) for token in phrase]


def random_replies(ask, constraint, count=40):
    whole = 0
    for seed in range(count):
        reply = ask(constraint=constraint, wishes=random_wishes(ask, seed), seed=seed, in_reasoning=seed % 2 == 1)
        assert "error" not in reply, reply["error"]
        if reply["is_whole"]:
            whole += 1
            yield reply
    assert whole >= count // 2


def accepts(ask, constraint, text, **options):
    wishes = ask(encode=text + END)["ids"]
    reply = ask(constraint=constraint, wishes=wishes, **options)
    assert "error" not in reply, reply["error"]
    return reply["ids"] == wishes


SCHEMAS = [
    {},
    {"type": "object"},
    Record.model_json_schema(),
    Tree.model_json_schema(),
    ZOD,
    {"type": "array", "prefixItems": [{"type": "null"}] * 3, "minItems": 1, "maxItems": 2},
    {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 3, "maxItems": 4},
    {"type": "object", "propertyNames": {"pattern": "^k\\d$"}, "additionalProperties": {"type": "boolean"}},
    {"oneOf": [{"const": 1}, {"const": "1"}, {"enum": [[1], {"a": None}]}]},
    {"type": "object", "properties": {"never": False, "none": {"type": "integer", "minimum": 2, "maximum": 1}}},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_whatever_the_masks_allow_is_valid(ask, schema):
    for reply in random_replies(ask, {"schema": schema}):
        jsonschema.validate(json.loads(content_of(reply)), schema)


def random_schema(generator, depth=0):
    def child():
        return random_schema(generator, depth + 1) if depth < 3 else generator.choice([True, False, {"type": "null"}])

    def children():
        return [child() for _ in range(generator.randint(1, 3))]

    def some(values):
        return generator.sample(values, generator.randint(1, 2))

    def count():
        return generator.randrange(4)

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    constants = [None, True, 0, 1, 1.5, "", "a", "1", [1], {"a": 1}]
    leading = {"anyOf": children, "oneOf": children, "allOf": lambda: [child()], "enum": lambda: some(constants)}
    leading |= {"const": lambda: generator.choice(constants), "not": dict}
    others = dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minimum", "exclusiveMaximum"], count)
    others |= {"items": child, "prefixItems": children, "additionalProperties": child, "required": lambda: some("abc")}
    others |= {"properties": lambda: {key: child() for key in some("abc")}, "pattern": lambda: "^a+$"}
    keywords = generator.sample(sorted(leading), 1) if generator.random() < 0.4 else generator.sample(sorted(others), 4)
    schema = {keyword: (leading | others)[keyword]() for keyword in keywords}
    return schema | ({"type": some(types)} if generator.random() < 0.7 else {})


def test_random_schemas_are_enforced_or_refused(ask):
    enforced = 0
    for seed in range(300):
        schema = random_schema(random.Random(seed))
        if "error" not in ask(constraint={"schema": schema}):
            enforced += 1
            validator = jsonschema.Draft202012Validator(schema)
            for reply in random_replies(ask, {"schema": schema}, 4):
                assert validator.is_valid(json.loads(content_of(reply))), (schema, content_of(reply))
    assert enforced > 150


def test_formats(ask):
    for reply in random_replies(ask, {"schema": Formats.model_json_schema()}, 20):
        value = json.loads(content_of(reply))
        assert re.fullmatch(r"[a-z]+://[\x21-\x7e]+", value["link"])
        Formats.model_validate(value | {"link": "http://a.example"})


@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_valid_json_is_allowed_in_the_usual_styles(ask, style):
    for schema, value in [(Record.model_json_schema(), RECORD), (ZOD, ZOD_VALUE), ({"type": "object"}, RECORD)]:
        assert accepts(ask, {"schema": schema}, json.dumps(value, ensure_ascii=False, **style))
    assert accepts(ask, {"schema": {"type": "string", "maxLength": 3}}, json.dumps("é🙂\x00"))


def test_bounds_on_numbers_are_exact(ask):
    generator = random.Random(0)
    limits = [-1000, -101, -99.5, -10, -1, -0.05, 0, 0.001, 0.1, 1, 1.5, 9, 10, 19, 20.25, 100, 12345]
    numbers = sorted({round(limit + step, 4) for limit in limits for step in (-1, -0.0001, 0, 0.0001, 1)})
    for _ in range(60):
        low, high = sorted(generator.sample(limits, 2))
        schema = {"type": generator.choice(["integer", "number"])}
        schema[generator.choice(["minimum", "exclusiveMinimum", "title"])] = low
        schema[generator.choice(["maximum", "exclusiveMaximum", "default"])] = high
        if "error" in ask(constraint={"schema": schema}):
            assert schema["type"] == "integer" and high - low <= 1.5
            continue
        validator = jsonschema.Draft202012Validator(schema)
        for number in numbers:
            text = f"{number + 0:.4f}".rstrip("0").rstrip(".")
            assert accepts(ask, {"schema": schema}, text) == validator.is_valid(number), (schema, text)
        for reply in random_replies(ask, {"schema": schema}, 2):
            validator.validate(json.loads(content_of(reply)))


PATTERNS = [r"^a+b?$", r"ab|^c", r"^(a|bc){2,3}$", r"^[^a\s]*\.$", r'^["\\\n]\D', r"^[é-你]{2}$", r"^(a*)*(?:b|)c+?$"]
PATTERNS += [r"^(?!\.)(?!.*\.\.)[a-c.]+$", r'^(?=.*1|b)(?!.*["é])[ab1"é]{2,3}$', r"^(?!^[a.]*$)(?=a|\.)"]
PATTERNS += [r"^a(?:c|(?!.*c)(?=b|1)b*(1(?=[ab])a?b?)?)$", r"(a(?!b$|é).*)$"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_are_exact(ask, pattern):
    generator, constraint = random.Random(0), {"schema": {"type": "string", "pattern": pattern}}
    expression = re.compile(pattern.replace("$", r"\Z"), re.ASCII)
    texts = ["".join(generator.choices('aaabbcc."\\\n 1é你🙂', k=generator.randrange(5))) for _ in range(300)]
    for text in texts + [
        json.loads(content_of(reply)) for reply in random_replies(ask, constraint, 6) if "$" in pattern
    ]:
        assert accepts(ask, constraint, json.dumps(text, ensure_ascii=False)) == bool(expression.search(text)), text


@pytest.mark.parametrize("pattern", [r"^a+b+$", r"é|^c", r"^(?!a)(b|é🙂)+", r"^a(b|(?!a)[a-c]+)$"])
def test_a_length_beside_a_pattern_is_exact(ask, pattern):
    generator, schema = random.Random(0), {"type": "string", "pattern": pattern, "minLength": 3, "maxLength": 4}
    for text in ["".join(generator.choices("aabbcé🙂", k=generator.randrange(7))) for _ in range(80)]:
        is_valid = bool(re.search(pattern, text)) and 3 <= len(text) <= 4
        assert accepts(ask, {"schema": schema}, json.dumps(text, ensure_ascii=False)) == is_valid, text


def test_a_long_repeat_in_a_pattern_is_exact(ask):
    constraint = {"schema": {"type": "string", "pattern": "^[a-z ]{30,150}$"}}
    for length in range(20, 160):
        assert accepts(ask, constraint, json.dumps(("the parameter " * 12)[:length])) == (30 <= length <= 150)


@pytest.mark.parametrize("count", [0, 1, 199, 200, 201, 399, 400, 401])
def test_the_counts_of_nested_repeats_are_exact(ask, count):
    text = {"type": "string", "minLength": 200, "maxLength": 400}
    numbers = {"type": "array", "items": {"type": "integer"}, "minItems": 200, "maxItems": 400}
    for inner, value in (text, ("the story " * 41)[:count]), (numbers, [7] * count):
        schema = {"type": "array", "items": inner, "minItems": 2, "maxItems": 300}
        assert accepts(ask, {"schema": schema}, json.dumps([value] * 2)) == (200 <= count <= 400)


def test_a_host_name_has_limits_on_each_label_and_on_the_whole(ask):
    label = r"[^\W_](?:(?:[^\W_]|-){0,61}[^\W_])?"
    constraint = {"schema": {"type": "string", "pattern": rf"^(?=.{{1,253}}\.?$){label}(?:\.{label})*\.?$"}}
    longest = ".".join(["a" * 63] * 4)[:253]
    for name in ["a", "x-1.Example.org.", longest, longest + "."]:
        assert accepts(ask, constraint, json.dumps(name)), name
    for name in ["", "a-.b", "a..b", "a" * 64, longest + "a"]:
        assert not accepts(ask, constraint, json.dumps(name)), name


def test_an_escape_does_not_get_round_a_look_ahead(ask):
    assert not accepts(ask, {"schema": {"type": "string", "pattern": "^(?!é)"}}, json.dumps("é"))


@pytest.mark.parametrize("schema", [Record.model_json_schema(), ZOD, {"type": "object", "properties": {}}])
def test_forced_calls_are_valid(ask, schema):
    text = {"properties": {"text": {"type": "string", "minLength": 3}}, "required": ["text"]}
    constraint = {"tools": [tool(schema), tool(text, "ff")], "required": True}
    for reply in random_replies(ask, constraint):
        assert calls_of(reply) and not content_of(reply)
        for name, arguments in calls_of(reply):
            jsonschema.validate(arguments, schema if name == "f" else text)


def test_the_shapes_of_a_reply(ask):
    def call(value):
        return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"

    tools = {"tools": [tool({"properties": {"a": {"type": ["string", "boolean"], "maxLength": 4}}})]}
    assert accepts(ask, tools, "Only text.") and accepts(ask, tools, f"Text.\n\n{call('<a>')}\n{call('False')}")
    assert not accepts(ask, tools, call("too long")) and not accepts(ask, tools, call("a") + " and text")
    assert not accepts(ask, tools | {"parallel": False}, f"{call('a')}\n{call('b')}")
    assert not accepts(ask, tools | {"required": True}, "Only text.")
    both = tools | {"schema": {"type": "object"}}
    assert accepts(ask, both, "{}") and accepts(ask, both, call("a")) and not accepts(ask, both, "Text")
    assert accepts(ask, both, "Free <tool_call> thoughts\n</think>\n\n{}", in_reasoning=True)
    assert not accepts(ask, both, "Never closed", in_reasoning=True)


def test_a_long_reply_outlasts_the_matchers_memory(ask):
    schema = {"type": "array", "items": {"type": "array", "items": {"type": "string", "maxLength": 20000}}}
    assert accepts(ask, {"schema": schema}, json.dumps([["word " * 4000]]))
    assert not accepts(ask, {"schema": schema}, json.dumps([["word " * 4000 + "!"]]))


REFUSED = [
    ("not", {"not": {"type": "null"}}),
    ("multipleOf", {"properties": {"a": {"multipleOf": 2}}}),
    ("uniqueItems", {"uniqueItems": True}),
    ("patternProperties", {"patternProperties": {}}),
    ("allOf", {"allOf": [{}, {}]}),
    ("oneOf", {"oneOf": [{"type": "number"}, {"type": "integer"}]}),
    ("required", {"anyOf": [{}], "required": ["a"]}),
    ("$ref", {"$ref": "other.json"}),
    ("format", {"type": "string", "format": "json-pointer"}),
    ("pattern", {"pattern": "^b(?!a)"}),
    ("pattern", {"pattern": "^(a(?!b))b?$"}),
    ("pattern", {"pattern": "^(a(?!b).)+$"}),
    ("pattern", {"pattern": "^(a(?=^b).)$"}),
    ("pattern", {"pattern": "^(?=(a(?=b)))$"}),
    ("pattern", {"pattern": "^(" + "a(?=a)" * 2000 + "a)$"}),
    ("pattern", {"pattern": "(a"}),
    ("pattern", {"pattern": "a+b+", "maxLength": 50000}),
    ("minItems", {"minItems": "2"}),
    ("type", {"type": "text"}),
]


@pytest.mark.parametrize(("keyword", "schema"), REFUSED)
def test_what_is_not_enforced_is_refused_by_name(ask, keyword, schema):
    assert f'"{keyword}"' in ask(constraint={"schema": schema})["error"]
    parameters = {"properties": {"p": schema}}
    assert f'tool f: the schema\'s keyword "{keyword}"' in ask(constraint={"tools": [tool(parameters)]})["error"]
    assert "error" not in ask(constraint={"tools": [tool(parameters, strict=False)], "required": True})


def test_schemas_that_nothing_satisfies(ask):
    endless = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    for schema in [False, {"enum": []}, {"$ref": "#"}, endless, {"type": "array", "minItems": 2, "maxItems": 1}]:
        assert "satisfies" in ask(constraint={"schema": schema})["error"]


def test_work_is_bounded(ask):
    assert accepts(ask, {"schema": {"anyOf": [{"$ref": "#"}, {"$ref": "#"}, {"type": "null"}]}}, "null")
    values = [f"value {i}" for i in range(10000)]
    assert accepts(ask, {"schema": {"items": {"enum": values}, "maxItems": 99}}, json.dumps(values[::500]))
    twins = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": count} for count in (2, 3)]}
    assert "too ambiguous" in ask(constraint={"schema": twins}, wishes=ask(encode="[" * 40)["ids"])["error"]
    chain = {"$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(1000)}, "$ref": "#/$defs/0"}
    assert "too deeply nested" in ask(constraint={"schema": chain})["error"]
