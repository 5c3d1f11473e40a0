"""What the tables, charts and `marl-eval.json` say about synthetic records and the published studies."""

import dataclasses
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from pytest import approx

from reticent.estimates import Estimate
from reticent.reports import charts, results
from reticent.reports.collection import RunCollection, SeedGroup, collect_runs
from reticent.reports.efficiency import make_efficiency_table
from reticent.reports.figures import make_figures
from reticent.reports.marl_eval import to_marl_eval
from reticent.reports.record import BehaviorRecord, RunRecord

PUBLISHED_RESULTS = Path(__file__).parents[2] / "results"


def make_record(method="silent", metrics=None, frontier=None, budget=None, settings=None, curve=(0, 1)):
    """Return a record with the final `metrics`. Each has the training `curve`, at steps 100, 200, ..."""
    metrics = {"reward": 0.0, "usage": 0.0} | (metrics or {})
    summary = {name: Estimate(value, value, value) for name, value in metrics.items()}
    summary |= {"seed": 0, "steps": 100 * len(curve), "wall_seconds": 1.0}
    config = {"task": "vote", "method": method} | (settings or {})
    if frontier:
        config["budget"] = "knee"
        summary["budget"] = budget
    curves = {"steps": [100 * number for number in range(1, len(curve) + 1)]} | dict.fromkeys(metrics, curve)
    return RunRecord(config, {}, summary, curves, BehaviorRecord(), frontier or {})


def make_group(label, *records):
    return SeedGroup("task", label, {f"{label}-{index}": record for index, record in enumerate(records)})


def make_collection(*groups):
    return RunCollection("title", list(groups), {}, {})


def make_dial_group_with_a_failed_seed():
    grid = {"budget": [0, 0.2, 1], "usage": [0, 0.18, 1]}
    solved = make_record("dial", {"reward": 0.88, "usage": 0.19}, grid | {"reward": [0, 0.9, 1]}, 0.2)
    failed = make_record("dial", {"reward": 0.01}, grid | {"reward": [0, 0, 0]}, 0.0, curve=(0, 0))
    return make_group("dial", solved, failed)


def get_drawn_points(plot, group, **arguments):
    axes = Figure().subplots()
    plot(axes, [group], {group.label: "red"}, **arguments)
    return [line.get_xydata().tolist() for line in axes.lines]


def test_return_ranks_methods_whose_reward_per_step_ties():
    frontier = {"budget": [0, 1], "usage": [0, 1], "reward": [-1, -1], "return": [-20, -10]}
    dial = make_group("dial", make_record("dial", {"reward": -1, "return": -10}, frontier, 1))
    silent = make_group("silent", make_record("silent", {"reward": -1, "return": -20}))

    dial_row, silent_row = results.make_group_table(make_collection(dial, silent))

    assert (dial_row["return_iqm"].value, silent_row["return_iqm"].value) == (-10, -20)
    assert dial_row["frontier_area"].value == -15
    assert list(dial_row).index("return") < list(dial_row).index("reward")
    assert {chart.keywords["name"] for chart in charts.select_charts([dial, silent])} == {"return", "usage"}


def test_failed_seed_has_its_own_curve_and_each_marker_is_on_its_frontier():
    group = make_dial_group_with_a_failed_seed()

    assert get_drawn_points(charts.plot_training_curves, group, name="reward") == [
        [[100, 0], [200, 1]],
        [[100, 0], [200, 0]],
    ]
    assert get_drawn_points(charts.plot_metric_against_cost, group, name="reward", cost_name="usage") == [
        [[0, 0], [0.18, 0.9], [1, 1]],
        [[0.18, 0.9]],
        [[0, 0], [0.18, 0], [1, 0]],
        [[0, 0]],
    ]
    assert results.make_group_table(make_collection(group))[0]["silent_seeds"] == 1


def test_row_counts_the_conclusions_of_its_seeds():
    conclusions = "no_gain", "inconclusive", "inconclusive"
    records = [make_record("dial", {"reward": 1, "usage": 0}) for _ in conclusions]
    for record, conclusion in zip(records, conclusions, strict=True):
        record.summary["conclusion"] = conclusion
    [row] = results.make_group_table(make_collection(make_group("dial", *records)))
    assert row["conclusions"] == "2 inconclusive, 1 no_gain"


def test_group_without_frontiers_has_a_point_for_each_seed():
    records = [make_record("cobe", {"reward": value, "usage": value / 2}) for value in (0, 1, 1)]
    seed_points, *_ = get_drawn_points(
        charts.plot_metric_against_cost, make_group("cobe", *records), name="reward", cost_name="usage"
    )
    assert seed_points == [[0, 0], [0.5, 1], [0.5, 1]]


def test_named_silent_group_is_the_control():
    labels = {"first": "cobe", "second": "tarmac", "no messages": "silent"}
    collection = make_collection(
        *(make_group(label, make_record(method)) for label, method in labels.items())
    )
    pairs = [(row["method"], row["over"]) for row in results.make_improvement_table(collection)]
    assert pairs == [("first", "second"), ("first", "no messages"), ("second", "no messages")]


def test_settings_table_lists_differences_between_methods():
    collection = make_collection(
        make_group("cobe", make_record("cobe", settings={"memory": "gru", "steps": 10, "seed": 1})),
        make_group("tarmac", make_record("tarmac", settings={"steps": 10})),
        make_group("silent", make_record(settings={"steps": 30})),
    )
    rows = [(row["setting"], row["value"], row["methods"]) for row in results.make_settings_table(collection)]
    assert sorted(rows) == [
        ("memory", "gru", "cobe"),
        ("memory", "none", "tarmac, silent"),
        ("steps", "10", "cobe, tarmac"),
        ("steps", "30", "silent"),
    ]


def test_rows_name_the_simulator_only_on_tasks_that_have_several():
    record = make_record(settings={"simulator": "fast"})
    record.summary["simulator"] = "sumo"
    groups = (
        SeedGroup("signals-grid", "silent", {"a": record}),
        SeedGroup("ring", "silent", {"b": make_record()}),
    )
    collection = make_collection(*groups)
    for table in (results.make_group_table(collection), results.make_run_table(collection)):
        simulators = {row["task"]: (row.get("simulator"), row.get("training_simulator")) for row in table}
        assert simulators["signals-grid"] == ("sumo", "fast")
        assert simulators["ring"] == (None, None)


@pytest.mark.parametrize(("task", "expected_name"), [("junction", "crashes"), ("forest:Fire", "events")])
def test_only_a_built_in_heatmap_is_captioned_as_crashes(task, expected_name):
    record = make_record(settings={"task": task})
    record = dataclasses.replace(record, behavior=BehaviorRecord(event_heatmap=[[0, 1]]))
    _, heatmap = make_figures([make_group("silent", record)])
    assert heatmap.name == expected_name
    assert ("crash" in heatmap.caption) == (expected_name == "crashes")


def assert_marl_eval_structure(environments):
    """Check what marl-eval's `DiagnoseData` and `create_matrices_for_rliable` require of each environment."""
    for tasks in environments.values():
        [method_names] = {frozenset(methods) for methods in tasks.values()}
        all_runs = [runs for methods in tasks.values() for runs in methods.values()]
        points = [point for runs in all_runs for run in runs.values() for point in run.values()]
        assert len({name.lower() for name in method_names if "," not in name}) == len(method_names)
        assert len({tuple(runs) for runs in all_runs}) == 1
        assert len({tuple(run) for runs in all_runs for run in runs.values()}) == 1
        assert len({frozenset(point) - {"step_count"} for point in points}) == 1


@pytest.mark.parametrize(
    ("study", "task", "method", "metric", "has_common_rows"),
    [
        ("radio", "swarm", "periodic", "bits", True),
        ("cobe", "junction", "cobe steps=3000000", "success", False),  # Its tasks differ in steps.
        ("own", "jaxmarl:HeuristicEnemySMAX", "random play", "return", True),
    ],
)
def test_marl_eval_has_every_run_of_a_published_study(study, task, method, metric, has_common_rows):
    collection = collect_runs(PUBLISHED_RESULTS / study)

    environments = to_marl_eval(collection)

    assert_marl_eval_structure(environments)
    expected_tasks = [*collection.groups_by_task] if has_common_rows else []
    assert [*environments.get("reticent", {})] == expected_tasks
    assert metric in environments[task][task][method]["run_1"]["step_1"]
    for group in collection.groups:
        runs = environments[group.task_label][group.task_label][group.label].values()
        assert [run["absolute_metrics"]["reward"][0] for run in runs] == group.get_summary_values("reward")


def test_marl_eval_gives_a_silent_run_a_range_cost_of_zero():
    collection = make_collection(
        make_group("acr", make_record("acr", {"range_cost": 0.5})),
        make_group("silent", make_record(curve=(0, 0))),
    )
    methods = to_marl_eval(collection)["task"]["task"]
    assert methods["acr"]["run_1"]["absolute_metrics"]["range_cost"] == [0.5]
    assert methods["silent"]["run_1"]["absolute_metrics"]["range_cost"] == [0]


def test_marl_eval_aligns_unequal_runs_and_keeps_every_seed():
    long_record = make_record(curve=(0, None, 4, 6))
    collection = make_collection(
        make_group("long, first", long_record, long_record),
        make_group("Long, first", long_record, long_record),
        make_group("short", make_record(curve=(1, 3))),
    )

    environments = to_marl_eval(collection)

    assert_marl_eval_structure(environments)
    assert list(environments) == ["reticent", "task seeds=2", "task seeds=1"]
    for method, expected_rewards in (("Long; first", [0, 2, 4, 6]), ("short", [1, 3, 3, 3])):
        *points, _ = environments["reticent"]["task"][method]["run_1"].values()
        assert [point["step_count"] for point in points] == [100, 200, 300, 400]
        assert [point["reward"][0] for point in points] == approx(expected_rewards)


def test_row_names_the_agents_whose_own_communication_is_not_metered():
    record = make_record()
    record.summary["unmetered_speakers"] = "speaker_0"
    rows = results.make_group_table(make_collection(make_group("a", record), make_group("b", make_record())))
    assert [row.get("unmetered_speakers") for row in rows] == ["speaker_0", None]


def test_efficiency_is_the_cheapest_shared_budget_that_keeps_95_percent_of_the_best_gain():
    grid = {"budget": [0, 0.2, 0.5, 1], "usage": [0, 0.2, 0.5, 1], "bits": [0, 20, 50, 100]}
    refined = {name: [values[0], values[1] / 2, *values[1:]] for name, values in grid.items()}
    dial = make_group(
        "dial",
        make_record("dial", {}, grid | {"reward": [1, 9, 10.6, 10.6]}, 0.5),
        make_record("dial", {}, refined | {"reward": [1, 11, 11, 10.6, 10.6]}, 0.1),
    )
    others = [
        make_group(method, make_record(method, {"reward": reward, "usage": 1, "bits": 64}))
        for method, reward in (("tarmac", 11), ("random", 6), ("silent", 1))
    ]

    assert make_efficiency_table(make_collection(dial, *others)) == [
        {"task": "task", "method": "dial", "best_gain": approx(0.96), "usage": 0.5, "bits": 50},
        {"task": "task", "method": "tarmac", "best_gain": 1, "usage": 1, "bits": 64},
        {"task": "task", "method": "random", "best_gain": 0.5},
    ]
    assert make_efficiency_table(make_collection(dial)) == []
