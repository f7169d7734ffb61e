"""When the planner groups machines, and how it shares a model among them."""

import json
from dataclasses import replace

import pytest

from cli.ctl import make_parser
from pipeline.cluster.plan.choose import DoesNotFit, choose
from pipeline.cluster.plan.costs import model_costs
from pipeline.cluster.plan.machines import NO_LINK, Goal, Gpu, Machine, Speeds
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.shard import Backends, ModelShard
from pipeline.params import ContextParams
from tests import tiny_models
from tests.cluster.plan.synthetic import GIB, links_of
from tests.in_process import saved

AUTO = Goal(may_group=True, context=512)
WIRED, WIFI = (1.25e8, 1e-4), (3e7, 3e-3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    model = tiny_models.build("llama3", num_key_value_heads=12, head_dim=32, **sizes)
    return tiny_models.save_safetensors(model, tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def model(path):
    return model_costs(open_checkpoint(str(path)), None, "f16")


def slow(name, speed=1.0, memory=GIB, **more):
    """So slow that the tiny model takes it as long as a real one takes a desktop."""
    return Machine(name, memory, Speeds(1e8 * speed, 3e9 * speed), **more)


def sizes(choice):
    return [len(group) for group in choice.plan.groups()]


def test_wired_processors_are_grouped_and_the_plain_ring_is_shown_beside_them(model):
    ring = [slow(name) for name in "abc"]
    choice = choose(model, ring, links_of(ring, *WIRED), AUTO)
    assert (sizes(choice), sizes(choice.other)) == ([3], [1, 1, 1])
    assert 2.5 < choice.layout.decode_rate / choice.other.layout.decode_rate < 3


def test_wifi_gpus_closed_ports_and_quick_models_are_not(model):
    ring = [slow("a"), slow("b")]
    wired = links_of(ring, *WIRED)
    over_wifi = choose(model, ring, links_of(ring, *WIFI), AUTO)
    assert over_wifi.other.layout.seconds < over_wifi.layout.seconds  # and yet it is not taken
    for choice in [
        over_wifi,
        choose(model, [ring[0], slow("b", gpu=Gpu(GIB, ring[1].speeds))], wired, AUTO),
        choose(model, [ring[0], slow("b", can_group=False)], wired, AUTO),
        choose(model, ring, replace(wired, exchanges={("a", "b"): NO_LINK}), AUTO),
        choose(model, [slow("a", 1000), slow("b", 1000)], wired, AUTO),
    ]:
        assert sizes(choice) == [1, 1]


def test_a_machine_on_wifi_is_left_out_of_the_group(model):
    ring = [slow("a"), slow("b"), slow("c", 0.9)]
    links = links_of(ring, *WIRED, c=WIFI)
    choice = choose(model, ring, links, replace(AUTO, choose_members=True))
    assert (choice.plan.members, sizes(choice)) == (("a", "b"), [2])


def test_shares_go_by_speed_until_the_memory_is_short(model):
    def weights(memory):
        ring = [slow("a"), slow("b", 3, memory)]
        choice = choose(model, ring, links_of(ring), Goal(group=2, context=512))
        return choice.plan.assignments[0].share.weights, choice.layout.parts[1]

    shares, part = weights(GIB)
    assert shares == (6, 18)
    shares, _ = weights(part.weights + part.cache + part.scratch - (4 << 20))
    assert shares[1] < 18


def test_a_group_does_not_stream_but_what_is_left_of_one_may(model):
    def deeper(costs):
        return costs._replace(layers=8 * costs.layers)

    model = deeper(model)._replace(sliced=lambda share, of=model.of: deeper(of(share)))
    ring = [slow(name, memory=90 << 20) for name in "ab"]
    goal = Goal(group=2, context=512)
    with pytest.raises(DoesNotFit, match="drop --tensor-parallel"):
        choose(model, ring, links_of(ring), goal)
    left = [replace(one, loaded=frozenset()) for one in ring]
    choice = choose(model, left, links_of(ring), goal)
    assert sizes(choice) == [1, 1]
    assert "cannot hold the model as groups" in choice.notes[0]


@pytest.mark.parametrize("variant", tiny_models.ONE_OF_EACH_KIND)
def test_the_plan_counts_what_each_member_loads_with_its_copies(variant):
    checkpoint, ring = open_checkpoint(str(saved(variant))), [slow("a"), slow("b", 2), slow("c")]
    choice = choose(model_costs(checkpoint, None, "f16"), ring, links_of(ring), Goal(group=3))
    backends = Backends(ContextParams(model="-", threads=1))
    for rank, part in enumerate(choice.layout.parts):
        shard = ModelShard(checkpoint, backends, part.assignment, None, "f16")
        shard.load_lm_head() if rank else shard.load_ends()
        assert shard.weight_bytes <= part.weights <= 1.15 * shard.weight_bytes  # with its vectors


def test_ctl_plan_shows_both_choices(path, tmp_path, capsys):
    machine = '[[machine]]\nmemory = "1GiB"\nmemory_rate = "100MB/s"\n'
    (file := tmp_path / "machines.toml").write_text('link = "1gbit,0.1ms"\n' + 2 * machine)
    for flags in ["--json"], []:
        asked = make_parser().parse_args(["plan", "-m", str(path), "--machines", str(file), *flags])
        asked.command(asked)
    first, text = capsys.readouterr().out.split("\n", 1)
    plan = json.loads(first)
    assert [one["tensor_parallel"] for one in plan["choices"]] == [2, 1]
    assert [(rank["group"], rank["share"]) for rank in plan["ranks"]] == [(0, 0.5)] * 2
    assert "With --tensor-parallel 1 on 2 ranks: decode" in text
