"""Many clients at once. router_load.py times the same work."""

import asyncio

from router_load import chat_request, crowd, start_instant_fleet
from wire import metrics


def test_large_prompts_and_many_streams_share_a_router(cluster):
    router = start_instant_fleet(cluster, token_gap_ms=20)
    request = chat_request("The quick brown fox jumps over the lazy dog. ", 220_000)
    asyncio.run(crowd(router, request, clients=150, count=1, streams=500, tokens=10))
    counted = metrics(router)
    assert (counted['requests_total{status="200"}'], counted["generated_tokens_total"]) == (650, 5150)
    assert counted['requests_running{tenant=""}'] == counted['requests_waiting{tenant=""}'] == 0
