"""A tensor-parallel group whose members are threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from pipeline import ContextParams
from pipeline.address import Address
from pipeline.batch import Batch, Commit, Excess, Span
from pipeline.cluster.protocol import LinkCodec
from pipeline.cluster.rank.tensor_parallel import Follower, Leader
from pipeline.cluster.transport import group_link
from pipeline.comm.network import AddressBook
from pipeline.errors import GroupError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.shard import Backends, ModelShard
from pipeline.placement import Assignment, Share
from pipeline.trace.recorder import Recorder
from tests.in_process import TOKENS, Model
from tests.layer_dumps import dump
from tests.processes import reserve_port

SECRET = bytes(range(32))


def listening():
    port = reserve_port()
    book = AddressBook(ContextParams(role="worker", listen=str(reserve_port())))
    return group_link.Listener(book, (port, port)), Address("127.0.0.1", port)


def connected(count, packs=(True,) * 9):
    listeners, addresses = zip(*(listening() for _ in range(count)), strict=True)
    members = [group_link.Member(f"member {i}", one) for i, one in enumerate(addresses)]

    def join(own):
        return group_link.connect(
            own, members, SECRET, listeners[own], packs[own], 30, lambda: None
        )

    with ThreadPoolExecutor(count) as pool:
        groups = list(pool.map(join, range(count)))
    for listener in listeners:
        listener.close()
    return groups


class Members:
    """A whole model on one group. The followers obey on threads that end with the leader."""

    groups = ()

    def __init__(self, path, weights, quant=None, cache_type="f32", options=None, packs=True):
        checkpoint = open_checkpoint(str(path))
        config, shards = checkpoint.config, []
        for member, own in enumerate(options or [{}] * len(weights)):
            backends = Backends(ContextParams(model=path, threads=1, **own))
            assignment = Assignment((range(config.layers),), share=Share(member, weights))
            shards.append(ModelShard(checkpoint, backends, assignment, quant, cache_type))
        self.groups = connected(len(weights), [packs and one.backend == "native" for one in shards])
        self.shard, self.ends = shards[0], shards[0].load_ends()
        exact = LinkCodec("f32", "f32", "f32", 50, "none")
        self.leader = Leader(self.groups[0], config, Share(0, weights), exact)
        rope = getattr(config.blocks[0].mixer, "rope", None)
        self._excess = rope.excess(len(TOKENS), len(TOKENS)) if rope else 0
        self._pool = ThreadPoolExecutor(len(weights))
        for shard, group in zip(shards, self.groups, strict=True):
            shard.join(group)
            if group.own:
                follower = Follower(group, shard, shard.load_lm_head(), config.width, Recorder())
                self._pool.submit(_follow, follower, group)

    def __del__(self):
        for leader in self.groups[:1]:
            leader.close()

    def step(self, *parts, every_row=False, commit=False):
        batch = batch_of(parts, every_row, commit)
        excess = tuple(Excess(span.sequence, self._excess) for span in batch.spans if self._excess)
        batch = batch._replace(rope_excess=excess)
        x = self.ends.embed(batch.ids)
        self.leader.announce(batch, x)
        return self.leader.logits(self.ends, self.shard.forward(batch, x))

    def dump(self, sequence):
        return {
            layer: sequences.dump_piece(sequence, layer, 0, 1 << 30, view)[1]
            for layer, sequences, view in self._layers(sequence)
        }

    def load(self, sequence, dumps):
        for layer, sequences, view in self._layers(sequence):
            sequences.load_piece(sequence, layer, len(dumps[layer]), dumps[layer], view)

    def _layers(self, sequence):
        for layer in self.shard.windows[0]:
            view = partial(self.leader.gathered, sequence, layer)
            yield layer, self.shard.sequences_of(layer), view


def _follow(follower, group):
    try:
        while True:
            follower.obey()
    except GroupError:
        pass
    finally:
        group.close()


def batch_of(parts, every_row=False, commit=False):
    """Each part is (sequence, start, tokens)."""
    spans = [Span(one, at, len(own), len(own) if every_row else 1) for one, at, own in parts]
    commits = tuple(Commit(span.sequence, span.start + span.tokens) for span in spans if commit)
    return Batch(
        0, tuple(spans), commits=commits, ids=tuple(token for *_, own in parts for token in own)
    )


def assert_a_group_equals_one_rank(path, weights, quant, cache_type, options=None):
    """Two prompts, a draft that is partly taken back, decode, and state that moves both ways."""
    members = Members(path, weights, quant, cache_type, options)
    alone = Model(path, quant=quant, cache_type=cache_type)

    def both(*spans, **how):
        parts = [(sequence, at, TOKENS[at : at + count]) for sequence, at, count in spans]
        x = alone.ends.embed([token for *_, tokens in parts for token in tokens])
        expected = alone.ends.logits(alone.forward(batch_of(parts, **how), x))
        np.testing.assert_array_equal(members.step(*parts, **how), expected)
        return expected

    both((0, 0, 58), (1, 0, 9), commit=True)
    both((0, 58, 5), every_row=True)
    both((0, 60, 1), (1, 9, 1), commit=True)
    for start in range(61, 65):
        both((0, start, 1), commit=True)
    both((0, 65, 3))
    dumps = dump(alone.shards[0], 0)
    assert members.dump(0) == dumps
    members.load(2, dumps)
    expected = both((0, 66, 4))
    np.testing.assert_array_equal(members.step((2, 66, TOKENS[66:70])), expected)
