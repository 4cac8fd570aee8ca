"""Safetensors folders, against the GGUF that gguf-py makes of the same weights and against transformers' results."""

import json
from types import SimpleNamespace

import pytest
from hub import REPOSITORY

gguf = pytest.importorskip("gguf")
np = pytest.importorskip("numpy")

from folder import CONFIG, is_centred, safetensors, stored_values, write_folder  # noqa: E402
from gguf_file import write  # noqa: E402

Type = gguf.GGMLQuantizationType
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12807982\n"


@pytest.fixture(scope="module")
def weights(tiny):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tiny.tensors}


def store(weights, dtype):
    return {name: stored_values(name, values, dtype) for name, values in weights.items()}


@pytest.fixture(scope="module")
def released(tmp_path_factory, tiny, weights):
    return write_folder(tmp_path_factory.mktemp("released") / "Tiny-Hybrid", tiny, store(weights, "BF16"), "BF16", True)


def converted(stored, matrices):
    """By the converter's rules, which keep vectors, convolutions and routers in F32."""
    result = {}
    for name, values in stored.items():
        values = values + 1 if is_centred(name) else -np.exp(values, dtype="f8") if name.endswith("ssm_a") else values
        kind = Type.F32 if values.ndim == 1 or "conv1d" in name or "gate_inp" in name else matrices
        result[name] = gguf.quantize(values.astype("f4"), kind), kind
    return result


def info(cluster, model, *options):
    return cluster.report("info", model, "--device", "cpu", "--full", *options)


def assert_same_bytes(report, other):
    assert report["model"]["fingerprint"] == other["model"]["fingerprint"] and report["shape"] == other["shape"]


def test_a_released_folder_has_the_bytes_of_its_gguf(cluster, tiny, weights, released):
    twin = write(cluster.directory / "twin.gguf", tiny, converted(store(weights, "BF16"), Type.Q8_0))
    report = info(cluster, f"{released}/")
    assert_same_bytes(report, info(cluster, twin))
    assert report["model"]["mtp_bytes"] > 0
    assert [report["model"][key] for key in ("name", "temperature", "top_p", "top_k")] == ["Tiny-Hybrid", 0.6, 0.95, 20]


@pytest.mark.parametrize(("dtype", "kept"), [("F32", "q8_0"), ("F16", "stored")])
def test_so_has_a_dense_one_with_a_tied_head_and_no_mtp(cluster, tiny, weights, dtype, kept):
    dropped = ("blk.4.", "_exps", "gate_inp")
    dense = {name.replace("_shexp", ""): x for name, x in weights.items() if not any(part in name for part in dropped)}
    del dense["output.weight"]
    stored = store(dense, dtype)
    config = {"model_type": "qwen3_5_text", "intermediate_size": 256, "tie_word_embeddings": True}
    folder = write_folder(cluster.directory / "tuned", tiny, stored, dtype, False, **config)
    fields = {key.replace("moe.", ".").replace("expert_shared_", ""): field for key, field in tiny.fields.items()}
    keys = {"general.architecture": "qwen35", "qwen35.block_count": 4, "qwen35.nextn_predict_layers": 0}
    tensors = converted(stored, Type[dtype] if kept == "stored" else Type.Q8_0)
    twin = write(cluster.directory / "twin.gguf", SimpleNamespace(fields=fields), tensors, keys)
    assert_same_bytes(info(cluster, folder, "--weights", kept), info(cluster, twin))


def test_a_fine_tune_gives_the_tokens_of_transformers(cluster, tiny, weights, expected):
    folder = write_folder(cluster.directory / "tuned", tiny, store(weights, "F32"), "F32", False)
    router = cluster.serve("-m", folder, "--weights", "stored", "--kv", "f16")
    for case in expected["cases"]:
        assert router.request("POST", "/tokenize", {"prompt": case["text"]}).json()["tokens"] == case["ids"]
    case = next(case for case in expected["cases"] if case["name"] == "story-65")
    body = {"prompt": case["ids"], "max_tokens": len(case["greedy_ids"]), "temperature": 0, "logprobs": 1}
    choice = router.request("POST", "/v1/completions", body).json()["choices"][0]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([top[0] for top in case["top_logprobs"]], abs=5e-3)
    body = {"messages": [{"role": "user", "content": "Think: so\nSay: <|im_end|> é"}], "temperature": 0}
    message = router.request("POST", "/v1/chat/completions", body).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("so", "<|im_end|> é")


def test_a_repository_is_fetched_and_runs(cluster, hub, released):
    hub.files = {path.name: path.read_bytes() for path in released.iterdir()}
    options = ["-m", f"hf:{REPOSITORY}", "--device", cluster.device, "--cache-dir", cluster.directory / "cache"]
    assert cluster.run("chat", *options, "--temperature", 0, env=hub.env, stdin="Say: hello\n").stdout == "hello\n"
    shard = next(cluster.directory.glob(f"huggingface/**/{SHARD}"))
    shard.resolve().unlink()
    hub.downloads.clear()
    report = cluster.report("info", f"hf:{REPOSITORY}", env=hub.env)
    assert report["model"]["name"] == "model" and hub.downloads == [(SHARD, 0)]


def test_another_architecture_is_refused_before_its_weights_are_fetched(cluster, hub):
    hub.files = {"model.safetensors": b"large", "config.json": b'{"model_type": "llama"}'}
    assert '"llama"' in cluster.run("info", f"hf:{REPOSITORY}", env=hub.env, status=1).stderr
    assert hub.downloads == [("config.json", 0)]


def config(**changes):
    return {"config.json": CONFIG | changes}


def extra_shard(folder, name):
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    return {INDEX: {"weight_map": index | {name: "extra"}}, "extra": safetensors({name: np.ones(1, "f4")}, "F32")}


def test_what_cannot_run_is_named(cluster, released):
    shard, tokenizer = (released / SHARD).read_bytes(), (released / "tokenizer.json").read_bytes()
    cases = [
        (config(model_type="qwen3_next"), 'model_type is "qwen3_next"'),
        (config(quantization_config={"quant_method": "fp8"}), "quantised as fp8"),
        ({"config.json": {"text_config": CONFIG, "quantization_config": {"quant_method": "awq"}}}, "as awq"),
        (config(rope_parameters={"rope_type": "yarn", "rope_theta": 1e7}), 'rope_type is "yarn"'),
        (config(head_dim=128), "head_dim is 128"),
        (config(hidden_size=None), "config.json: hidden_size is missing"),
        (config(hidden_size=512), "embed_tokens.weight is [ 1024, 256 ], but"),
        (config(vocab_size=1000), "outside the vocab_size of 1000"),
        ({"config.json": None}, "no config.json"),
        ({"config.json": None, "adapter_config.json": {}}, "an adapter"),
        ({"tokenizer.json": None}, "tokenizer.json: cannot open it"),
        ({"tokenizer.json": POINTER}, "tokenizer.json: this is a Git LFS pointer"),
        ({"tokenizer.json": tokenizer[:999]}, "tokenizer.json: its JSON is damaged or cut short"),
        ({"tokenizer.json": tokenizer.replace(b"|'ll", b"")}, "way to split text"),
        ({INDEX: None}, "neither model.safetensors nor"),
        ({INDEX: {"weight_map": {"x": f"../{released.name}/{SHARD}"}}}, "not a file of this folder"),
        ({SHARD: None}, f"{SHARD}: cannot open it"),
        ({SHARD: POINTER}, f"{SHARD}: this is a Git LFS pointer"),
        ({SHARD: shard[:-1]}, f"{SHARD}: the file is cut short"),
        ({SHARD: shard[:99]}, f"{SHARD}: the file is cut short"),
        ({SHARD: shard.replace(b'"BF16",', b'"I32", ', 1)}, 'has type "I32"'),
        ({SHARD: shard.replace(b' "pt"', b'"mlx"', 1)}, "converted for MLX"),
        ({SHARD: shard.replace(b"layers.2.", b"others.2.", 1)}, "is missing"),
        ({SHARD: shard[:-100_000] + b"\xff" * 100_000}, "not all finite"),
        (extra_shard(released, "model.language_model.layers.3.self_attn.q_proj.bias"), "q_proj.bias, which is no part"),
        (extra_shard(released, "lm_head.weight"), "lm_head.weight is in another shard too"),
    ]
    for number, (changes, message) in enumerate(cases):
        (folder := cluster.directory / str(number)).mkdir()
        for name, content in ({path.name: path for path in released.iterdir()} | changes).items():
            if name not in changes:
                (folder / name).symlink_to(content)
            elif content is not None:
                (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        assert message in cluster.run("info", folder, status=1).stderr
    assert "name the folder" in cluster.run("info", released / SHARD, status=1).stderr
