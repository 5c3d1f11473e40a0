import pytest

import reticent
from reticent.config.declarations import get_all_settings, list_presets
from reticent.config.methods import METHODS
from reticent.config.run import RunConfig
from reticent.config.tasks import TASKS
from reticent.files import read_toml

PAIRS = [(task, method) for task in TASKS for method in METHODS]
INCOMPATIBLE_PAIRS = {(task, "i2c") for task, spec in TASKS.items() if spec.continuous}


@pytest.mark.parametrize(("task", "method"), sorted(set(PAIRS) - INCOMPATIBLE_PAIRS))
def test_every_pair_has_defaults_that_survive_a_round_trip(task, method):
    config = RunConfig.resolve(
        {"task": task, "method": method} | ({"net": "a.sumocfg"} if task == "signals" else {})
    )
    assert RunConfig.resolve(config.to_dict()) == config


def test_presets_contain_only_declared_settings():
    for preset in list_presets().values():
        assert preset.keys() <= get_all_settings().keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": ["vote"]}, "Unknown task"),
        ({"hiden": 3}, "Did you mean 'hidden'"),
        ({"vision": 1}, "vote has no setting 'vision'. It belongs to: junction"),
        ({"method": "silent", "loss": 0.1}, "silent has no setting 'loss'"),
        ({"envs": True}, "envs must be an integer"),
        ({"envs": 1.5}, "envs must be an integer"),
        ({"envs": 100}, r"minibatches \(8\) must divide envs \(100\)"),
        ({"envs": 8}, "dial needs envs of at least 16"),
        ({"discount": float("nan")}, "discount must be a number from 0 to 1"),
        ({"task": "junction", "addressed": True}, "junction has none"),
        ({"addressed": 1}, "addressed must be one of True, False"),
    ],
)
def test_invalid_setting_raises_an_error_that_names_it(settings, message):
    with pytest.raises(reticent.UsageError, match=message):
        RunConfig.resolve({"task": "vote"} | settings)


def test_config_file_with_bom_and_crlf_resolves_like_a_clean_one(tmp_path):
    path = tmp_path / "run.toml"
    path.write_bytes(b'\xef\xbb\xbftask = "vote"\r\nlearning-rate = 1e-3\r\nsteps = 2e6\r\n')
    assert RunConfig.resolve(read_toml(path)) == RunConfig.resolve(
        {"task": "vote", "learning_rate": 0.001, "steps": 2_000_000}
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("agents", [9, 64, 100, 1000, 10_000])
def test_default_batch_size_shrinks_on_large_networks(method, agents):
    training = RunConfig.resolve({"task": "catchup", "method": method, "agents": agents}).training
    full_batch_size = 15 * 256 if method == "acr-literal" else 3200
    assert training.batch_size <= max(
        full_batch_size * 64 / agents, 20 * 2 * max(2, METHODS[method].min_envs)
    )


@pytest.mark.parametrize(
    ("channel", "copies"), [({}, 1), ({"loss": 0.05}, 2), ({"loss": 0.2}, 3), ({"loss": 0.2, "burst": 3}, 1)]
)
def test_junction_dial_defaults_to_enough_copies_for_one_percent_residual_loss(channel, copies):
    config = RunConfig.resolve({"task": "junction", **channel})
    assert config.for_evaluation({"loss": 0.5, "budget": copies}).method_settings.copies == copies
    with pytest.raises(reticent.UsageError, match="budget must be"):
        config.for_evaluation({"budget": copies + 0.1})


def test_stored_run_gets_no_preset_for_a_setting_that_it_lacks(tmp_path):
    text = 'task = "junction"\nmethod = "dial"\nloss = 0.2\n[written_by]\nformat = 1\ntask_version = 1'
    (tmp_path / "config.toml").write_text(text)
    assert reticent.load(tmp_path).config.method_settings.copies == 1


@pytest.mark.parametrize(
    "task", ["catchup", "slowdown", "ring", "eight", "powergrid", "relay", "signals-grid"]
)
def test_the_two_silent_controls_of_a_network_task_have_one_learner(task):
    silent, dppo = (RunConfig.resolve({"task": task, "method": method}) for method in ("silent", "dppo"))
    assert silent.training == dppo.training
