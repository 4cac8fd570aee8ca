"""Writes variants of the tiny model with gguf-py."""

from pathlib import Path
from typing import Any

import gguf

Tensors = dict[str, tuple[Any, Any]]  # the stored array and its type


def write(path: Path, tiny: Any, tensors: Tensors, keys: dict[str, Any] | None = None, **options: Any) -> Path:
    keys = {"general.architecture": "qwen35moe", **(keys or {})}
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for name, field in tiny.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, keys.get(name, field.contents()), *field.types)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
