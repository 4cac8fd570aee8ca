"""Prints the CPU time that engine/text takes with a model's vocabulary: time_text.py GGUF TEXT_FILE"""

import json
import re
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from cluster import ROOT, tool_path
from text_driver import Ask, text_driver

CHAT_CHARACTERS, MESSAGE_CHARACTERS = 220_000, 2_200


def time_chats(ask: Ask, text: str) -> None:
    seconds = []
    for start in range(0, len(text) - CHAT_CHARACTERS + 1, CHAT_CHARACTERS):
        parts = [text[at : at + MESSAGE_CHARACTERS] for at in range(start, start + CHAT_CHARACTERS, MESSAGE_CHARACTERS)]
        messages = [{"role": ["user", "assistant"][i % 2], "content": part} for i, part in enumerate(parts)]
        seconds.append(ask(messages=messages)["cpu_seconds"])
    print(f"a new chat of {CHAT_CHARACTERS:,} characters: {statistics.median(seconds) * 1e3:.2f} ms")


def time_masks(ask: Ask, name: str, constraint: object, reply: str) -> None:
    wishes = ask(encode=reply + "<|im_end|>")["ids"]
    result = ask(constraint=constraint, wishes=wishes)
    assert result["ids"] == wishes
    seconds = result["mask_seconds"]
    print(
        f"{name}, {len(wishes)} masks: mean {statistics.mean(seconds) * 1e6:.0f} us, most {max(seconds) * 1e6:.0f} us"
    )


def time_all_masks(ask: Ask, text: str) -> None:
    rows = [
        {"id": i, "title": " ".join(text[i * 40 : i * 40 + 40].split()), "tag": "alpha", "done": True}
        for i in range(20)
    ]
    fields: dict[str, dict[str, object]] = {
        "id": {"type": "integer", "minimum": 0},
        "title": {"type": "string"},
        "tag": {"enum": ["alpha", "beta"]},
        "done": {"type": "boolean"},
    }
    limited = fields | {"title": {"type": "string", "maxLength": 80}, "tag": {"pattern": "^[a-z]{1,12}$"}}
    wide = fields | {"title": {"type": "string", "pattern": "^.{0,900}$"}}
    reply = json.dumps({"rows": rows}, indent=2, ensure_ascii=False)
    time_masks(ask, "any JSON object", {"schema": {"type": "object"}}, reply)
    for name, properties in (("a schema", fields), ("with a length and a pattern", limited), ("with ^.{0,900}$", wide)):
        schema = {"properties": {"rows": {"items": {"properties": properties, "required": list(properties)}}}}
        time_masks(ask, name, {"schema": schema}, reply)
    addresses = [f"{'.'.join(re.findall('[a-z]{3,9}', text[i * 999 :])[:2])}@example.org" for i in range(100)]
    time_masks(
        ask, "e-mail addresses", {"schema": {"items": {"type": "string", "format": "email"}}}, json.dumps(addresses)
    )
    tool = {"function": {"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}}
    call = f"<tool_call>\n<function=write>\n<parameter=text>\n{text[:4000]}\n</parameter>\n</function>\n</tool_call>"
    time_masks(ask, "a forced call", {"tools": [tool], "required": True}, call)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with text_driver(tool_path(ROOT / "build/baton", "text_driver"), sys.argv[1]) as driver:
        sample = Path(sys.argv[2]).read_text()
        time_chats(driver, sample)
        time_all_masks(driver, sample)
