"""The typed messages: what a peer may put in one, and what it may not."""

import math

import pytest
from msgspec.structs import replace

from pipeline import ContextParams, WireError
from pipeline.cluster import protocol
from pipeline.cluster.worker.worker import negotiate_codec
from pipeline.comm.schema import read
from pipeline.comm.wire import pack, unpack
from tests.cluster.messages import EXAMPLES, attach_for, plain

PEERS = ("127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3")
each_message = pytest.mark.parametrize("body", EXAMPLES, ids=lambda body: type(body).__name__)


@each_message
def test_a_message_arrives_as_it_was_sent(body):
    assert unpack(pack("tag", {}, meta=body)).read(type(body)) == body


@each_message
def test_a_number_is_never_a_bool_or_a_nan_and_the_error_names_the_field(body):
    meta = plain(body)
    for name in (name for name, value in meta.items() if type(value) in (int, float)):
        for wrong in True, math.nan, math.inf, "1":
            with pytest.raises(WireError, match=rf"\$\.{name}`"):
                read(meta | {name: wrong}, type(body))


def test_a_reports_statistics_keep_their_types():
    report = next(body for body in EXAMPLES if isinstance(body, protocol.RankReport))
    stats = {"direct": True, "slots": 3, "hit_rate": 0.5}
    found = read(plain(report) | {"experts": stats}, protocol.RankReport).experts
    assert list(map(type, found.values())) == [bool, int, float]


def test_a_peers_text_is_made_short_and_printable_and_such_a_name_is_refused():
    words = "no\x1b[2J\n" + "x" * 9999
    assert read({"reason": words}, protocol.Refused).reason == "no [2J " + "x" * 1993
    for name in "f16\x1b[2J", "f16\n", "x" * 2001:
        with pytest.raises(WireError, match="receives"):
            read({"receives": name}, protocol.Link)
    with pytest.raises(WireError, match="fault") as raised:
        read({"reason": "", "fault": words, "bad_input": False}, protocol.Failed)
    assert str(raised.value).isprintable()
    assert len(str(raised.value)) < 600


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rank": 0}, "no such rank"),
        ({"rank": 3}, "no such rank"),
        ({"ring": ["a:1", "b:port"]}, "b:port"),
        ({"ring": ["a:1"] * 257}, "length <= 256"),
        ({"hidden": 1 << 21}, "hidden"),
        ({"assignment": [[]]}, "do not rise"),
        ({"assignment": [[[4, 6], [1, 2]]]}, "do not rise"),
        ({"assignment": [[[1, 10]]]}, "do not rise"),
        ({"assignment": [[[-1, 2]]]}, ">= 0"),
        ({"assignment": [[[1, 2]], -1]}, "below zero"),
    ],
)
def test_an_impossible_place_in_a_ring_is_refused(change, reason):
    meta = plain(attach_for(PEERS))
    meta["info"] |= change
    with pytest.raises(WireError, match=reason):
        read(meta, protocol.Attach)


def test_a_workers_own_flags_each_override_the_heads_codec_until_a_switch(caplog):
    offered = protocol.LinkCodec("sparse", "sparse", "sparse", 30.0, "lz4")
    attach = replace(attach_for(PEERS), codec=offered)

    def sends(attach, **given):
        params = ContextParams.of(model="", rank=1, peers=PEERS, **given)
        return negotiate_codec(params, given, attach)

    assert sends(attach) == offered
    assert sends(attach, comm_sparse_percentage=10) == replace(offered, sparse_percentage=10)
    own = sends(attach, comm_datatype="f16/q8_0")
    assert own == protocol.LinkCodec("q8_0", "q8_0", "q8_0", 30, "lz4", own=True)
    assert not caplog.messages
    assert sends(replace(attach, switched=True), comm_datatype="f16") == offered
    assert caplog.messages == ["the head has overridden this rank's --comm-datatype"]
