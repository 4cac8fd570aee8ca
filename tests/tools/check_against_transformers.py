"""Compares Baton with Hugging Face's tokenizer and model on the same weights. Needs torch and transformers.

FOLDER is the model as transformers loads it, and MODEL is that folder again, or the GGUF converted from it. The exit
status is 1 if a token id differs, or if the top log-probabilities differ by more than the tolerance on average.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from cluster import ROOT, Cluster, Router

PROMPT_TOKENS = [1, 7, 40, 65, 130, 257, 500, 1100]  # on both sides of the engine's chunk and block sizes
STEPS, TOP = 16, 8


def compare_ids(router: Router, tokenizer: Any, texts: dict[str, str]) -> bool:
    tokens, differing = 0, []
    for name, text in texts.items():
        wanted = tokenizer.encode(text, verbose=False)
        tokens += len(wanted)
        if router.request("POST", "/tokenize", {"prompt": text}).json()["tokens"] != wanted:
            differing.append(name)
    size = sum(len(text.encode()) for text in texts.values())
    print(f"token ids: {len(texts)} files, {size:,} bytes, {tokens:,} tokens; files that differ: {differing or 'none'}")
    return not differing


def complete(router: Router, prompt: list[int]) -> Any:
    request = {"model": "any", "prompt": prompt, "max_tokens": STEPS, "temperature": 0, "logprobs": TOP}
    request |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    response = router.request("POST", "/v1/completions", request)
    assert response.status == 200, response.text
    return response.json()["choices"][0]


def compare_logprobs(folder: Path, prompts: list[list[int]], choices: list[Any]) -> float:
    """transformers reads Baton's own continuation, so that both score the same positions. Returns the mean error."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    errors, agreed = [], 0
    for prompt, choice in zip(prompts, choices, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + choice["token_ids"][:-1]]), logits_to_keep=STEPS).logits[0]
        steps = zip(
            logits.double().log_softmax(-1), choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True
        )
        for wanted, token, top in steps:
            agreed += int(wanted.argmax()) == token
            errors += [abs(float(wanted[int(key.removeprefix("token_id:"))]) - value) for key, value in top.items()]
    positions = len(prompts) * STEPS
    assert len(errors) == positions * TOP
    mean = sum(errors) / len(errors)
    print(f"top {TOP} log-probabilities at {positions} positions: mean error {mean:.6f}, largest {max(errors):.6f}")
    print(f"the same greedy token at {agreed} of {positions}")
    return mean


def main() -> int:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 files: all are tokenised, and some give prompts")
    parser.add_argument("--baton", type=Path, default=ROOT / "build/baton")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kv", default="f16")
    parser.add_argument("--weights", default="stored", help="how Baton keeps a folder's matrices")
    parser.add_argument("--tolerance", type=float, default=0.002)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.folder)
    texts = {str(path): path.read_bytes().decode() for path in options.texts}
    sources = list(texts.values())
    prompts = [
        tokenizer.encode(sources[i * len(sources) // len(PROMPT_TOKENS)][: 20 * count])[:count]
        for i, count in enumerate(PROMPT_TOKENS)
    ]
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(options.baton.resolve(), options.model, options.device, Path(directory))
        try:
            kinds = ["--kv", options.kv, "--weights", options.weights]
            router = cluster.serve(*kinds, "--ctx", 2048, "--slots", 1, "--log-level", "warn")
            same_ids = compare_ids(router, tokenizer, texts)
            choices = [complete(router, prompt) for prompt in prompts]
        finally:
            cluster.close()
    mean = compare_logprobs(options.folder, prompts, choices)
    return 0 if same_ids and mean <= options.tolerance else 1


if __name__ == "__main__":
    sys.exit(main())
