"""Real ranks that lap the ring, and that have too little memory."""

import json

from pipeline import Ring
from pipeline.bench.trace.read import read_trace
from pipeline.bench.trace.timeline import make_timeline
from pipeline.comm.dump import read_dump

GREEDY = {"temp": 0, "max_tokens": 6, "ignore_eos": True}
PROMPTS = [list(range(1, 40)), [7, 8, 9], list(range(50, 70))]


def test_laps_change_no_token_and_show_in_dumps_and_traces(tiny, alone, tmp_path):
    trace, dumps = tmp_path / "trace.json", tmp_path / "dumps"
    options = {"local": 2, "threads": 1, "n_layer_window": 2, "chunk_size": 8}
    with Ring(tiny, trace=trace, dump_folder=dumps, **options) as ring:
        streams = [ring.stream(prompt, **GREEDY) for prompt in PROMPTS]
        for prompt, stream in zip(PROMPTS, streams, strict=True):
            got, wanted = stream.result(), alone.generate(prompt, **GREEDY)
            assert (got.tokens, got.logprobs) == (wanted.tokens, wanted.logprobs)
        windows = [rank.layers for rank in ring.ranks()]
    laps = len(windows[0])
    assert laps > 1

    index = [json.loads(line) for line in (dumps / "index.jsonl").read_text().splitlines()[1:]]
    for entry in index:
        assert len(read_dump(dumps / entry["file"])) == sum(row["tokens"] for row in entry["rows"])
    cuts = {stop for rank in windows for _, stop in rank}
    assert {entry["layer"] for entry in index} == cuts

    lanes = make_timeline(read_trace(trace)).lanes
    flights = next(lane for lane in lanes if lane.is_link).events
    first = [one for one in flights if one.batch == 0]
    assert len(first) == laps
    assert first[0].end <= first[1].start
