"""The parts of `ep scale` that need no ranks: shapes, the routing's rows, and speeds."""

from collections import Counter

import pytest
import torch

import ep
from ep.bench.scale.shapes import choose_shapes, cut_into_nodes
from ep.bench.traffic import Cluster
from ep.cli.commands.scale import speed
from ep.cli.main import main
from ep.testing.models import MODELS
from ep.testing.workload import Workload


def shapes_of(job, ranks=None, nodes=None, one_machine=False):
    return choose_shapes(job, ranks, nodes, one_machine)


def test_one_machine_is_measured_whole_and_cut_in_two():
    shapes, left_out = shapes_of([0] * 6, one_machine=True)
    sizes = [(shape.node_count, len(shape.members)) for shape in shapes]
    assert sizes == [(1, 1), (1, 2), (1, 4), (1, 6), (2, 2), (2, 4), (2, 6)]
    assert shapes[-1].nodes == (0, 0, 0, 1, 1, 1)
    assert not left_out


def test_ranks_fill_real_nodes_in_turn_however_the_launcher_dealt_them():
    shapes, _ = shapes_of([0, 1, 2, 0, 1, 2])
    assert [shape.members for shape in shapes] == [(0,), (0, 3), (0, 1, 3, 4), tuple(range(6))]
    assert shapes[2].nodes == (0, 1, 0, 1)


def test_ranks_spread_over_the_real_nodes_that_have_room():
    shapes, left_out = shapes_of([0, 1, 1, 2, 2], ranks=[2, 3, 4], nodes=[1, 2])
    assert [shape.members for shape in shapes] == [(1, 2), (0, 1), (1, 2, 3, 4)]
    assert list(left_out) == ["3 ranks on 1 node", "4 ranks on 1 node", "3 ranks on 2 nodes"]


def test_a_job_that_is_too_small_is_refused():
    with pytest.raises(ep.InputError, match=r"--nodes has 3.* nodes have \[2, 2\] ranks"):
        shapes_of([0, 0, 1, 1], nodes=[2, 3])
    with pytest.raises(ep.InputError, match="--ranks has 8, but the launcher started 4"):
        shapes_of([0, 0, 1, 1], ranks=[2, 8])


def test_the_rows_of_one_token_by_hand():
    """Rank 1's gateway on the other node is rank 3, which is there with ranks 2 and 4."""
    cluster = Cluster(nodes=[0, 0, 1, 1, 1], placement=[0, 1, 2, 3, 4, 4])
    ids = torch.tensor([[0, 1, 3, 4, 5, -1]])
    load = cluster.load(1, ids)
    assert load.delivered.tolist() == [1, 1, 0, 1, 2]
    assert load.in_node.tolist() == [[0, 1, 0, 1, 0], [1, 0, 0, 0, 1]]
    assert load.network.tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, 1, 0]]
    assert load.totals() == (3, 2, 1)
    assert cluster.direct_load(1, ids).totals() == (4, 1, 3)


@pytest.mark.parametrize("nodes", [[0, 0, 0], [0, 1, 2], [0, 1, 0, 2, 1, 1, 1]])
def test_the_rows_equal_those_of_a_walk_through_the_tokens(nodes):
    torch.manual_seed(0)
    placement = torch.randint(len(nodes), (12,)).tolist()
    members = {node: [r for r, own in enumerate(nodes) if own == node] for node in nodes}
    for source, home in enumerate(nodes):
        ids = torch.randint(-1, 12, (40, 4))
        hops = {"in_node": [], "network": []}
        for token in ids.tolist():
            ranks = {placement[expert] for expert in token if expert >= 0}
            for node in {nodes[rank] for rank in ranks}:
                gateway = members[node][members[home].index(source) % len(members[node])]
                hops["network"] += [(source, gateway)] * (node != home)
                hops["in_node"] += [(gateway, r) for r in ranks & set(members[node]) - {gateway}]
        load = Cluster(nodes, placement).load(source, ids)
        for link, pairs in hops.items():
            ends = [Counter(pair[end] for pair in pairs) for end in (0, 1)]
            expected = [[counts[rank] for rank in range(len(nodes))] for counts in ends]
            assert getattr(load, link).tolist() == expected


@pytest.mark.parametrize("ranks", [64, 160])
def test_a_token_goes_to_no_more_nodes_than_the_limit(ranks):
    nodes = cut_into_nodes(ranks, 8)

    def reached(limit):
        limited = Workload(MODELS["deepseek-v3"], 500, max_nodes=limit)
        ids, weights = limited.routing(3, nodes, torch.Generator().manual_seed(0))
        assert all(len(set(token)) == 8 for token in ids.tolist())
        torch.testing.assert_close(weights.sum(1), torch.ones(500))
        homes = torch.tensor(limited.placement(ranks))[ids] // 8
        assert len(homes.unique()) == ranks // 8
        return max(len(set(token)) for token in homes.tolist())

    assert reached(None) > 4 == reached(4)


@pytest.mark.parametrize("text", ["50", " 50.0 ", "50GB/s", "50 GB/s", "400Gb/s", "0.05TB/s"])
def test_a_speed_may_have_a_unit(text):
    assert speed(text) == pytest.approx(50e9)


@pytest.mark.parametrize("text", ["", "0", "-5", "nan", "inf", "fast", "50G", "400gb/s", "1,5"])
def test_a_bad_speed_is_refused(capsys, text):
    with pytest.raises(SystemExit, match="2"):
        main(["scale", f"--network-speed={text}"])
    assert f"{text!r} is not a speed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 4 --nodes 3", "--nodes has 3, but none of the rank counts [1, 2, 4]"),
        ("--ranks 2 1000", "--ranks is 1000"),
        ("--node-size 161", "--node-size is 161"),
        ("--max-nodes 2 --node-size 1 --model olmoe", "may hold only"),
        ("--max-nodes 4 --routing recorded.npz", "a recording that --max-nodes cannot change"),
        ("--plot chart.txt", "it must end in"),
    ],
)
def test_bad_values_are_refused_before_any_rank_starts(capsys, arguments, message):
    assert main(["scale", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mpirun", "message"), [("no-such-mpirun", "MPIRUN is"), ("true", "yourself, as in: mpirun")]
)
def test_an_mpirun_that_cannot_be_used_is_named(capsys, monkeypatch, mpirun, message):
    pytest.importorskip("mpi4py")
    monkeypatch.setenv("MPIRUN", mpirun)
    assert main(["scale"]) == 2
    assert message in capsys.readouterr().err
