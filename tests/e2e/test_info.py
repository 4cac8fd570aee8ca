"""`baton info`."""

import pytest
from cluster import TINY_MODEL, Cluster


def test_the_seeded_35b_has_the_real_files_tensors(cluster: Cluster) -> None:
    report = cluster.report("info", "seeded:35b", "--device", "cpu", "--vram", "8G")
    counts = {name: entry["tensors"] for name, entry in report["types"].items()}
    assert counts == {"F32": 368, "Q8_0": 260, "MXFP4": 80, "Q5_K": 40, "Q6_K": 3, "BF16": 2}
    assert (report["model"]["weight_bytes"], report["model"]["mtp_bytes"]) == (22_171_582_976, 512_079_872)
    token = report["per_token"]
    assert (token["state_bytes"], token["f16_kv_bytes"]) == (62_914_560 + 2_949_120, 20_480)
    assert (token["q8_kv_bytes"], token["q8q4_kv_bytes"]) == (10_880, 8_320)
    assert token["shared_weight_bytes"] + token["expert_bytes"] + token["head_bytes"] == pytest.approx(2.73e9, rel=0.01)
    assert report["memory_plan"]["total_bytes"] <= 8 << 30


def test_info_names_a_damaged_tensor(cluster: Cluster) -> None:
    damaged = bytearray(TINY_MODEL.read_bytes())
    damaged[-2000:] = b"\xff" * 2000
    path = cluster.directory / "damaged.gguf"
    path.write_bytes(damaged)
    assert "fingerprint" in cluster.run("info", TINY_MODEL, "--full").stdout
    assert "not finite; download the file again" in cluster.run("info", path, "--full", status=1).stderr
