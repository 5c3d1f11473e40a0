"""The scenario on SUMO files that the user supplies."""

from reticent.config.sumo_files import find_sumo_only_feature, read_options, summarize_files
from reticent.config.sumo_options import OptionSupport, get_option_support, get_refusal_reason
from reticent.config.task_settings import RouteFileSettings, SumoNetworkSettings
from reticent.errors import TaskError
from reticent.tasks.signals.scenario import ControlConfig, Scenario, SumoOptions


def make_custom_scenario(settings: SumoNetworkSettings) -> Scenario:
    """Build a scenario from the `.sumocfg`, or the network and route files, that `settings` names.

    Raises:
        TaskError: If the files use a feature that the selected simulator cannot run as a control task.
    """
    options = read_options(settings)
    sumo_options: SumoOptions = {f"--{name}": value for name, value in options.items()}
    _validate_options(settings, options)
    sumo_options |= inspect_files(settings, options)
    control = ControlConfig(
        interval_seconds=settings.interval,
        yellow_seconds=settings.yellow,
        observe_phase=True,
        observe_demand=settings.observe_demand,
        infer_upstream_lanes=True,
        min_green_seconds=settings.min_green,
        max_green_seconds=settings.max_green,
        all_red_seconds=settings.all_red,
    )
    return Scenario(
        settings.net,
        sumo_options,
        control,
        episode_seconds=settings.seconds,
        is_legacy=settings.is_legacy,
        breaks_deadlocks=not settings.is_legacy,
    )


def inspect_files(settings: RouteFileSettings, options: dict[str, str]) -> SumoOptions:
    """Validate the files that `options` list, and return any further options that SUMO needs to run them.

    Raises:
        TaskError: If they use a feature that the simulator of `settings` cannot run as a control task.
    """
    if settings.is_legacy:
        return {}
    _validate_features(settings, options)
    is_sorted = all(summary.is_sorted for summary in summarize_files(options, "route-files").values())
    # SUMO skips the vehicles that are out of order, unless it loads whole files at the start.
    return {} if is_sorted else {"--route-steps": 0}


def _validate_options(settings: SumoNetworkSettings, options: dict[str, str]) -> None:
    """Reject the refused options. A legacy run can have been trained with any of them but `load-state`."""
    for name, value in options.items():
        is_exempt = settings.is_legacy and name != "load-state"
        if get_option_support(name) is OptionSupport.REFUSED and not is_exempt:
            raise TaskError(
                f"{settings.net}: The option {name} is {value}, but {get_refusal_reason(name)}. Remove it."
            )


def _validate_features(settings: RouteFileSettings, options: dict[str, str]) -> None:
    """Reject timed program switches, and the fast simulator on files that it does not model."""
    for path, summary in summarize_files(options, "additional-files").items():
        if "wautJunction" in summary.tags:
            raise TaskError(
                f"{settings.net}: <wautJunction> in {path} switches the program of a signal that an agent "
                "controls. Remove it."
            )
    if settings.simulator == "fast" and (feature := find_sumo_only_feature(options)):
        raise TaskError(
            f"{settings.net or settings.routes}: simulator 'fast' does not model {feature}. "
            "Use --simulator sumo."
        )
