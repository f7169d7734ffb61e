import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import CommParams, ContextParams, InputError, SamplingParams
from pipeline.address import Address, parse_address
from pipeline.placement import parse_split, place_layers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10.0.0.2:7000", ("10.0.0.2", 7000)),
        (" Box-1.Local:1 ", ("box-1.local", 1)),
        ("[::1]:65535", ("::1", 65535)),
        ("[FE80:0:0::1%eth0]:80", ("fe80::1%eth0", 80)),
    ],
)
def test_addresses(text, expected):
    assert parse_address(text) == Address(*expected) == parse_address(str(Address(*expected)))


@pytest.mark.parametrize(
    "text",
    ["", "a", "a:", ":7", "a:0", "a:65536", "a:x", "a:-1", "::1:7", "[::1", "[::g]:7", "a b:7",
     "1.2.3.999:7", "tcp://a:7", "a;b:7", "*:7"],
)  # fmt: skip
def test_bad_addresses(text):
    with pytest.raises(InputError):
        parse_address(text)


@pytest.mark.parametrize(
    ("layers", "split", "counts"),
    [(32, "10/22", [10, 22]), (32, "10,22", [10, 22]), (32, "1/3", [8, 24]), (7, "1/1", [4, 3]),
     (7, "0.2, 0.4 ,0.4", [1, 3, 3]), (4, "1/1000", [1, 3])],
)  # fmt: skip
def test_splits(layers, split, counts):
    assert list(map(len, place_layers(layers, len(counts), parse_split(split)))) == counts


@pytest.mark.parametrize("split", ["", "1/", "a/b", "0/4", "-1/4", "nan/1", "inf/1", 5])
def test_bad_splits(split):
    with pytest.raises(InputError, match="positive share"):
        parse_split(split)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12))
def test_shares_that_sum_to_the_layers_are_exact(counts):
    placement = place_layers(sum(counts), len(counts), counts)
    assert [len(part) for part in placement] == counts
    assert [layer for part in placement for layer in part] == list(range(sum(counts)))


def test_the_default_split_counts_the_output_matrix():
    assert list(map(len, place_layers(32, 2, head_load=4))) == [14, 18]
    assert list(map(len, place_layers(4, 3, head_load=99))) == [1, 2, 1]


def test_options_are_normalised_and_reach_the_comm_params():
    params = ContextParams.of(
        model="m", peers="A:1,b:2", comm_datatype="F32_Sparsity", comm_sparse_percentage="80"
    )
    assert params.peers == ("a:1", "b:2")
    assert params.comm == CommParams(datatype="f32_sparsity", sparse_percentage=80)
    assert ContextParams.of(**params.as_options()) == params


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CommParams(sparse_percentage=0), "--comm-sparse-percentage: 0"),
        (lambda: CommParams(sparse_percentage=True), "--comm-sparse-percentage: True"),
        (lambda: CommParams(datatype=None), "--comm-datatype: None"),
        (lambda: SamplingParams(temp=float("nan")), "--temp: nan"),
        (lambda: SamplingParams(top_k=1.5), "--top-k: 1.5"),
        (lambda: SamplingParams(stop=[""]), "not empty"),
        (lambda: SamplingParams.of(tmp=1), "try temp"),
        (lambda: ContextParams(model="m", comm="f16"), "must be a CommParams"),
        (lambda: ContextParams(model="m", peers=7), "--peers"),
    ],
)
def test_bad_values_name_their_flag(make, message):
    with pytest.raises(InputError, match=message):
        make()
