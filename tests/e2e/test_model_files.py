"""Files written by gguf-py, the format's own library, and baton ppl, which shows whether two of them are one model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
from cluster import TINY_MODEL, Cluster

gguf = pytest.importorskip("gguf")
np = pytest.importorskip("numpy")

from gguf_file import Tensors, write  # noqa: E402

Type = gguf.GGMLQuantizationType


@pytest.fixture
def tensors(tiny: Any) -> Tensors:
    return {tensor.name: (tensor.data, tensor.tensor_type) for tensor in tiny.tensors}


def ppl(cluster: Cluster, model: Path, *options: object) -> Any:
    return cluster.report("ppl", "-m", model, "--device", "cpu", *options)


def assert_one_model(cluster: Cluster, story: Path, models: Iterable[Path]) -> None:
    first, *others = [ppl(cluster, model, "-f", story, "--ctx", 32, "--chunks", 2) for model in models]
    assert first["perplexity"] > 1 and others and all(other == first for other in others)


# Where the halves lie in the blocks of the types that gguf-py decodes but cannot encode.
SCALES = {"Q3_K": slice(108, 110), "Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}
SCALES |= dict.fromkeys(["IQ4_NL", "IQ4_XS", "IQ3_S"], slice(0, 2))


def encode(values: Any, kind: Any) -> Any:
    """The types of SCALES get random codes and sub-scales under small scales."""
    halves = SCALES.get(kind.name)
    if not halves:
        return gguf.quantize(values, kind)
    random = np.random.default_rng(values.size)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (values.size // weights, size), np.uint8)
    blocks[:, halves] = random.uniform(0, 1e-4, blocks[:, halves][:, ::2].shape).astype("<f2").view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


@pytest.mark.parametrize("name", ["F16", "BF16", "Q8_0", "MXFP4", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *SCALES])
def test_each_type_decodes_as_in_gguf_py(cluster: Cluster, tiny: Any, tensors: Tensors, story: Path, name: str) -> None:
    kind, twin = Type[name], dict(tensors)
    for tensor in ("token_embd", "blk.0.ssm_out", "blk.1.ssm_alpha", "blk.2.ffn_gate_inp", "blk.3.ffn_down_exps"):
        stored = encode(gguf.dequantize(*tensors[f"{tensor}.weight"]), kind)
        tensors[f"{tensor}.weight"] = stored, kind
        twin[f"{tensor}.weight"] = gguf.dequantize(stored, kind), Type.F32
    files = [write(cluster.directory / "typed.gguf", tiny, tensors), write(cluster.directory / "f32.gguf", tiny, twin)]
    assert_one_model(cluster, story, files)


def test_fused_tensors_and_a_file_without_mtp(cluster: Cluster, tiny: Any, tensors: Tensors, story: Path) -> None:
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.4.")}
    fusions = {f"{block}.ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"] for block in range(4)}
    fusions |= {"0.attn_qkv_gate": ["attn_qkv", "attn_gate"], "1.ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}
    fusions |= {"3.attn_qkv": ["attn_q", "attn_k", "attn_v"]}
    for whole, names in fusions.items():
        parts = [tensors.pop(f"blk.{whole[0]}.{name}.weight") for name in names]
        tensors[f"blk.{whole}.weight"] = np.concatenate([data for data, _ in parts], -2), parts[0][1]
    keys = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 0}
    assert_one_model(cluster, story, [TINY_MODEL, write(cluster.directory / "fused.gguf", tiny, tensors, keys)])


def test_a_split_model_opens_by_any_part(cluster: Cluster, tiny: Any, tensors: Tensors, story: Path) -> None:
    write(cluster.directory / "m.gguf", tiny, tensors, split_max_tensors=40, small_first_shard=True)
    parts = sorted(cluster.directory.glob("m-*.gguf"))
    assert len(parts) == 4
    assert_one_model(cluster, story, [TINY_MODEL, parts[0], parts[2]])
    parts[2].rename(renamed := cluster.directory / "renamed.gguf")
    assert "NAME-00001-of-00004.gguf" in cluster.run("info", renamed, status=1).stderr
    assert f"{parts[2].name}: cannot open it" in cluster.run("info", parts[0], status=1).stderr
    parts[2].symlink_to(parts[1])
    assert "another part" in cluster.run("info", parts[0], status=1).stderr


def test_what_would_run_wrongly_is_named(cluster: Cluster, tiny: Any, tensors: Tensors) -> None:
    tensors["blk.1.ssm_out.scale"] = np.ones(1, np.float32), Type.F32
    path = write(cluster.directory / "scaled.gguf", tiny, tensors)
    assert "blk.1.ssm_out.scale" in cluster.run("info", path, status=1).stderr
    path = write(cluster.directory / "mmproj.gguf", tiny, {}, {"general.architecture": "clip"})
    assert "vision projector" in cluster.run("info", path, status=1).stderr


def test_kl_tells_equal_from_close_from_wrong(cluster: Cluster, tiny: Any, tensors: Tensors, story: Path) -> None:
    base = cluster.directory / "base.bin"
    saved = ppl(cluster, TINY_MODEL, "-f", story, "--ctx", 48, "--kv", "f16", "--save-logits", base)
    same = ppl(cluster, TINY_MODEL, "--base-logits", base, "--kv", "f16", "--slots", 4, "--step-tokens", 7)
    assert same["perplexity"] == pytest.approx(saved["perplexity"]) and same["same_top_percent"] == 100
    tensors["blk.0.ssm_a"] = tensors["blk.0.ssm_a"][0] * 100, Type.F32
    wrong = ppl(cluster, write(cluster.directory / "wrong.gguf", tiny, tensors), "--base-logits", base)
    close = ppl(cluster, TINY_MODEL, "--base-logits", base, "--kv", "q8")
    assert same["kl"] < 1e-7 < close["kl"] < 1e-3 < wrong["kl"]
    assert "--ctx 4096" in cluster.run("ppl", "-m", TINY_MODEL, "-f", story, "--ctx", 4096, status=1).stderr
