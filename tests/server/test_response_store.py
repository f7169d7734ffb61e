"""The bound on stored responses."""

import pytest

from pipeline.server.apis.response_store import ResponseStore, Stored
from pipeline.server.responses import ApiError


def test_the_least_recently_used_make_way_and_one_too_large_evicts_none():
    small = Stored(b"{}", bytes(1000))
    store = ResponseStore(2 * small.size)
    for id in "ab":
        store.put(id, small)
    store.get("a")
    store.put("c", small)
    store.put("d", Stored(b"{}", bytes(9999)))
    assert [store.get(id) for id in "ac"] == [small] * 2
    for id in "bd":
        with pytest.raises(ApiError, match="is stored"):
            store.get(id)
