"""Writes the tiny model as transformers would have saved it, by undoing what llama.cpp's converter does."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Arrays = dict[str, Any]

KEY_HEADS, VALUE_HEADS, HEAD, MTP = 2, 4, 128, "4"
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONFIG = {
    "model_type": "qwen3_5_moe_text",
    **{"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 4, "mtp_num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 262144},
    **{"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS, "rms_norm_eps": 1e-6},
    **{"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    **{"shared_expert_intermediate_size": 256, "layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
WHOLE_NAMES = {
    "output": "lm_head",
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
NAMES = {
    **{"token_embd": "embed_tokens", "output_norm": "norm", "attn_norm": "input_layernorm"},
    **{"post_attention_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"},
    **{"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z", "ssm_out": "linear_attn.out_proj"},
    **{"ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b", "ssm_norm": "linear_attn.norm"},
    **{"ssm_conv1d": "linear_attn.conv1d", "ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"},
    **{"ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.*.{x}_proj" for x in ("gate", "up", "down")},
}


def rounded(values: Any, dtype: str) -> Any:
    kind = gguf.GGMLQuantizationType[dtype]
    return gguf.dequantize(gguf.quantize(values, kind), kind)


def is_centred(name: str) -> bool:
    return name.endswith("norm.weight") and "ssm_norm" not in name


def stored_values(name: str, values: Any, dtype: str) -> Any:
    """What a folder of this type holds for a GGUF's values, still in the GGUF's order."""
    return rounded(values - 1 if is_centred(name) else np.log(-values) if name.endswith("ssm_a") else values, dtype)


def _grouped(short: str, values: Any) -> Any:
    if short == "ssm_out":
        return _grouped("attn_gate", values.T).T
    if not NAMES.get(short, "").startswith("linear_attn") or short == "ssm_norm":
        return values
    start = 2 * KEY_HEADS * HEAD if short in ("attn_qkv", "ssm_conv1d") else 0
    heads = values[start:].reshape(VALUE_HEADS // KEY_HEADS, KEY_HEADS, -1).swapaxes(0, 1)
    values = np.concatenate([values[:start], heads.reshape(values[start:].shape)])
    return values[:, None] if short == "ssm_conv1d" else values


def renamed(stored: Arrays, root: str) -> Arrays:
    """Experts are fused in the even layers, and come one by one in the others."""
    result = {}
    for name, values in stored.items():
        layer, short = name.split(".", 2)[1:] if name.startswith("blk.") else ("", name)
        short, suffix = short.removesuffix(".weight"), ".weight" * name.endswith(".weight")
        parent = "mtp.layers.0" if layer == MTP else f"{root}.layers.{layer}" if layer else root
        theirs = (WHOLE_NAMES.get(short) or f"{parent}.{NAMES[short]}") + suffix
        if "*" not in theirs:
            result[theirs] = _grouped(short, values)
        elif int(layer) % 2:
            result |= {theirs.replace("*", str(index)): expert for index, expert in enumerate(values)}
        elif short == "ffn_down_exps":
            result[f"{parent}.mlp.experts.down_proj"] = values
        elif short == "ffn_up_exps":
            result[f"{parent}.mlp.experts.gate_up_proj"] = np.hstack([stored[name.replace("_up", "_gate")], values])
    return result


def safetensors(arrays: Arrays, dtype: str) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    parts, end = [], 0
    for name, values in arrays.items():
        parts.append(gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[dtype]).tobytes())
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [end, end := end + len(parts[-1])]}
    text = json.dumps(header).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *parts])


def _text_files(tiny: Any, config: dict[str, Any], as_released: bool) -> dict[str, Any]:
    tokens, types, merges, template = (
        tiny.fields[f"tokenizer.{key}"].contents()
        for key in ("ggml.tokens", "ggml.token_type", "ggml.merges", "chat_template")
    )
    added = {i: {"content": tokens[i], "special": i == 1008} for i, kind in enumerate(types) if kind in (3, 4)}
    last = max(added)
    tokenizer = {
        "added_tokens": [{"id": i, **token} for i, token in added.items() if i != last],
        "pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": SPLIT}}]},
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens) if types[i] == 1},
            "merges": merges if as_released else [merge.split(" ") for merge in merges],
        },
    }
    settings = {"eos_token": "<|im_end|>", "added_tokens_decoder": {last: added[last]}}
    return {
        "config.json": {"model_type": "qwen3_5_moe", "text_config": config} if as_released else config,
        "generation_config.json": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": settings | ({"chat_template": template} if as_released else {}),
    } | ({} if as_released else {"chat_template.jinja": template})


def write_folder(path: Path, tiny: Any, stored: Arrays, dtype: str, as_released: bool, **config: Any) -> Path:
    """The released models are shards, with a vision tower. A fine-tune is often one file of the language model."""
    files = _text_files(tiny, CONFIG | config, as_released)
    if as_released:
        arrays = renamed(stored, "model.language_model") | {"model.visual.pos_embed.weight": np.ones(3, np.float32)}
        shards = {f"model-0000{i + 1}-of-00003.safetensors": list(arrays)[i::3] for i in range(3)}
        index = {name: shard for shard, names in shards.items() for name in names}
        files["model.safetensors.index.json"] = {"weight_map": index}
    else:
        arrays = renamed(stored, "model")
        shards = {"model.safetensors": list(arrays)}
    path.mkdir()
    for name, content in files.items():
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    for shard, names in shards.items():
        (path / shard).write_bytes(safetensors({name: arrays[name] for name in names}, dtype))
    return path
