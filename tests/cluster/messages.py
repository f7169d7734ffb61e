"""A valid example of every typed message, and a link with no socket."""

import msgpack
from msgspec import inspect

from pipeline import CommParams, ContextParams
from pipeline.batch import Batch, Span
from pipeline.cluster import protocol
from pipeline.comm import schema
from pipeline.comm.wire import Inbox
from pipeline.options import pick
from pipeline.placement import Assignment

CODEC = protocol.LinkCodec("f16", "f16", "f16", 50.0, "none")
KINDS = [
    kind
    for kind in vars(protocol).values()
    if isinstance(kind, type) and issubclass(kind, schema.Body) and kind is not schema.Body
] + [protocol.RankReport]


class Loop(Inbox):
    """A link that receives what was sent on it."""

    send_multipart = Inbox.put


def plain(body):
    """The meta that a typed message travels as."""
    return msgpack.unpackb(schema.encode(body))


def attach_for(peers):
    head = ContextParams(model="model", rank=0, peers=peers, layer_split="3/3/3", context=512)
    options = pick(head.as_options(), protocol.SHARED_OPTIONS + protocol.INHERITED_OPTIONS)
    assignment = Assignment((range(1, 2), range(4, 6)), 1 << 20)
    return protocol.Attach(
        run=1,
        process="a head",
        info=protocol.RankInfo(2, 1, peers, assignment, "model", 9, 64),
        peers=peers,
        place=1,
        options=plain(options),
        codec=CODEC,
        switched=False,
        manifest={},
        any_model=False,
    )


_BY_HAND = {
    protocol.Attach: attach_for(("127.0.0.1:1", "127.0.0.1:2", "[::1]:3")),
    protocol.LinkCodec: CODEC,
    protocol.Sample: protocol.Sample("Q8_0", 256, 512, 1 << 22),
    protocol.ExpertsAttach: protocol.ExpertsAttach("a", None, [(0, range(2))], CommParams(), 1.0),
    Assignment: Assignment((range(2),)),
    Batch: Batch(0, (Span(0, 0, 2, 1),)),
    range: range(2),
}
_SIMPLE = {
    inspect.BoolType: True,
    inspect.IntType: 2,
    inspect.FloatType: 1.5,
    inspect.StrType: "0" * 64,
    inspect.BytesType: b"data",
    inspect.AnyType: "any",
}


def _example(node):
    if (kind := getattr(node, "cls", None)) in _BY_HAND:
        return _BY_HAND[kind]
    match node:
        case inspect.Metadata():
            return _example(node.type)
        case inspect.UnionType():
            return _example(node.types[0])
        case inspect.EnumType():
            return next(iter(kind))
        case inspect.DictType():
            return {_example(node.key_type): _example(node.value_type)}
        case inspect.TupleType():
            return tuple(map(_example, node.item_types))
        case inspect.VarTupleType():
            return (_example(node.item_type),)
        case inspect.ListType():
            return [_example(node.item_type)]
        case inspect.StructType() | inspect.DataclassType() | inspect.TypedDictType():
            return kind(**{field.name: _example(field.type) for field in node.fields})
    return _SIMPLE[type(node)]


# A TensorList is no meta but a payload, and has tests of its own.
_PAYLOADS = protocol.TensorList, protocol.StoredScheme
EXAMPLES = [_example(inspect.type_info(kind)) for kind in KINDS if kind not in _PAYLOADS]
