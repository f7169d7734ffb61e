"""Rings with tensor-parallel groups, as real processes."""

import signal

import pytest

from pipeline import InputError, Ring
from pipeline.bench.trace.read import read_trace
from pipeline.bench.trace.timeline import make_timeline, summarise
from tests.in_process import TOKENS, saved
from tests.networks import networks
from tests.processes import GREEDY, free_peers

SAMPLED = {"max_tokens": 12, "temp": 0.8, "seed": 3, "ignore_eos": True}


def same(one, other):
    return (one.tokens, one.logprobs) == (other.tokens, other.logprobs)


@pytest.mark.parametrize(
    ("ranks", "size", "split", "groups"),
    [(4, 2, None, [0, 0, 1, 1]), (3, 3, "3/1/2", [0, 0, 0]), (5, 3, None, [0, 0, 0, 1, 1])]
    + [(8, size, None, [rank // size for rank in range(8)]) for size in (4, 8)],
)
@pytest.mark.slow_unless(ranks=[3, 4])
def test_streams_drafts_and_cached_prefixes_equal_one_rank(tiny, alone, ranks, size, split, groups):
    prompts = [TOKENS[:9] * 8, TOKENS, TOKENS[:1]]
    options = {"layer_split": split, "draft": "lookup", "prefix_cache": "on", "threads": 1}
    with Ring(tiny, local=ranks, tensor_parallel=size, **options) as ring:
        streams = [ring.stream(prompt, **SAMPLED) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert same(stream.result(), alone.generate(prompt, **SAMPLED))
        again = ring.generate(TOKENS, **SAMPLED)
        assert again.cached_tokens > 100
        assert same(again, streams[1].result())
        reports = ring.ranks()
    assert [rank.group for rank in reports] == groups
    assert all(rank.exchanges and rank.exchange_bytes_sent for rank in reports[:2])
    assert all(rank.exchange_wait_s > 0 for rank in reports)
    leads_a_link = [max(groups) > 0 and not rank % size for rank in range(ranks)]
    assert [rank.activation_bytes_sent > 0 for rank in reports] == leads_a_link


def test_a_session_is_the_same_file_under_any_grouping(tmp_path):
    path, files, replies = str(saved("qwen3.5-moe", "gguf")), [], []
    for options in {}, {"local": 3, "tensor_parallel": 2}:
        with Ring(path, threads=1, draft="none", chunk_size=32, **options) as ring:
            chat = ring.conversation()
            first = chat.generate(TOKENS[:70], **SAMPLED)
            chat.save(file := tmp_path / f"{len(files)}.session")
            files.append(file)
            restored = ring.conversation()
            restored.restore(files[0])
            replies.append(restored.generate([*TOKENS[:70], *first.tokens, 5], **SAMPLED))
    assert files[0].read_bytes() == files[1].read_bytes()
    assert replies[1].cached_tokens > 70
    assert same(*replies)


@pytest.mark.parametrize("variant", ["llama3", "gpt-oss", "deepseek-v3"])
@pytest.mark.slow_unless(variant=["llama3"])
def test_a_worker_with_no_model_is_sent_only_its_slices_and_only_once(launch, tmp_path, variant):
    path, peers, cache = str(saved(variant)), free_peers(2), tmp_path / "cache"
    launch("--rank", 1, "--peers", ",".join(peers), "--cache-dir", cache, "-t", 1)
    with Ring(path, threads=1) as ring:
        expected, whole = ring.generate(TOKENS[:40], **SAMPLED), ring.ranks()[0].weight_bytes
    for _ in range(2):
        with Ring(path, peers=peers, tensor_parallel=2, layer_split="1/1", threads=1) as ring:
            assert same(ring.generate(TOKENS[:40], **SAMPLED), expected)
            member = ring.ranks()[1]
        stored = sum(file.stat().st_size for file in cache.glob("**/entries/*"))
        assert (
            0 < stored <= member.weight_bytes_received <= 1.1 * member.weight_bytes < 0.75 * whole
        )


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow_unless(fault=[signal.SIGKILL])
def test_losing_a_member_regroups_the_rest(launch, tiny, alone, fault):
    peers, asked = free_peers(3), SAMPLED | {"max_tokens": 200}
    workers = [launch.rank(tiny, rank, peers) for rank in (1, 2)]
    with Ring(
        tiny, peers=peers, tensor_parallel=3, layer_split="1/1/1", peer_timeout=2, threads=1
    ) as ring:
        stream = ring.stream(TOKENS, **asked)
        next(pieces := iter(stream))
        workers[0].send_signal(fault)
        assert list(pieces)
        assert same(stream.result(), alone.generate(TOKENS, **asked))
        assert [rank.group for rank in ring.ranks()] == [0, 0]


def test_the_exchange_takes_a_datatype_only_by_name(tiny, alone):
    exact = alone.generate(TOKENS, **SAMPLED)
    with Ring(tiny, local=2, tensor_parallel=2, comm_datatype="q8_0", threads=1) as ring:
        assert same(ring.generate(TOKENS, **SAMPLED), exact)
        plain = ring.ranks()[1].exchange_bytes_sent
    replies = []
    for chunk in 16, 150:
        options = {"comm_datatype": "exchange=f16", "chunk_size": chunk, "threads": 1}
        with Ring(tiny, local=2, tensor_parallel=2, **options) as ring:
            replies.append(ring.generate(TOKENS, **SAMPLED))
            assert ring.ranks()[1].exchange_bytes_sent < 0.55 * plain
    assert same(*replies)
    assert replies[0].logprobs != exact.logprobs
    assert replies[0].logprobs[0] == pytest.approx(exact.logprobs[0], abs=0.02)


def test_a_trace_has_every_member_and_only_the_links_between_groups(tiny, tmp_path):
    file = tmp_path / "trace.json"
    with Ring(tiny, local=4, tensor_parallel=2, trace=file, threads=1) as ring:
        ring.generate(TOKENS, **SAMPLED)
    for phase in summarise(make_timeline(read_trace(str(file)))).phases:
        assert [(link.sender, link.receiver) for link in phase.links] == [(0, 2), (2, 0)]
        assert all(rank.seconds["compute"] for rank in phase.ranks)
        assert all(link.bytes for link in phase.links)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"local": 2, "tensor_parallel": 3}, "needs as many ranks"),
        ({"local": 2, "tensor_parallel": 0}, "tensor.parallel"),
        ({"local": 2, "tensor_parallel": 2, "expert_slots": 4}, "conflicts with --expert-slots"),
        ({"local": 4, "tensor_parallel": 2, "comm_datatype": "f16/f16/f16"}, "has 3 types"),
        ({"local": 2, "comm_datatype": "exchange=auto"}, "fixed type"),
        ({"local": 2, "comm_datatype": "exchange=f16/exchange=f16"}, "twice"),
    ],
)
def test_options_that_do_not_fit_are_refused(tiny, options, cause):
    with pytest.raises(InputError, match=cause):
        Ring(tiny, **options)


@pytest.mark.slow
def test_an_exchange_port_that_cannot_be_reached(launch, tiny, alone):
    """Asked for, a group fails with the port's name. Unasked, the ring does without."""
    peers, (closed, own) = free_peers(2), (one.split(":")[1] for one in free_peers(2))
    launch.rank(tiny, 1, peers, "--exchange-port", f"{closed}:{own}")
    flags = *GREEDY, "-n", 3, "--peer-timeout", 2
    launch.rank(tiny, 0, peers, *flags, "-tp", 2).ends(1, f"exchange port, 127.0.0.1:{closed}")
    head = launch.rank(tiny, 0, peers, *flags, "--json").ends(0, "cannot be in a group")
    assert [rank["group"] for rank in head.json()["ranks"]] == [0, 1]


@pytest.mark.slow
def test_discovered_hosts_with_a_key_form_a_group_that_equals_one_rank(
    launch, tiny, alone, tmp_path
):
    from pipeline.comm.keys import create_key_file

    create_key_file(str(tmp_path / "key"))
    shared = "--cluster-key", tmp_path / "key", "-t", 1
    with networks() as made:
        head, *hosts = (made.host(f"10.77.0.{number}") for number in (1, 2, 3))
        for number, host in enumerate(hosts):
            cache = "--cache-dir", tmp_path / f"cache{number}"
            launch("--join", *cache, *shared, prefix=host).await_log("waiting for the head")
        flags = "-m", tiny, "--discover", "-tp", 3, *GREEDY, "-n", 20, "--json"
        result = launch(*flags, *shared, prefix=head).json()
    expected = alone.generate(GREEDY[1], temp=0, ignore_eos=True, max_tokens=20)
    assert result["logprobs"] == expected.logprobs
    assert [rank["group"] for rank in result["ranks"]] == [0, 0, 0]
