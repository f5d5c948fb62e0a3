"""Plans for ranks that are not running."""

from dataclasses import replace

from framework.model.batch import Limits
from framework.plan.planner import Room
from framework.plan.profile import Rates
from framework.plan.schedules import ScheduleConfig
from framework.profiling.dry_run import Basis, layouts
from framework.profiling.settings import Settings
from tests.plan.models import profile_of


def figures(planned):
    return planned.step_seconds, [plan.footprint for plan in planned.plans], planned.arrangement


def test_a_compared_layout_has_the_figures_of_its_whole_plan():
    rates = Rates(upload=1e4, download=1e4, host_update=1e4, device_update=1e6)
    basis, settings = Basis(profile_of(8), Room(150_000, rates=rates)), Settings(Limits(8, 1, 16))
    with basis.with_workers(settings, 4) as searching:
        options = list(layouts(searching, settings, 4))
        named = [replace(settings, schedule=ScheduleConfig(option.schedule)) for option in options]
        cases = [(its, 4 // option.replicas, option.replicas) for its, option in zip(named, options, strict=True)]
        unproved = [searching.plan(*case, only_figures=True) for case in cases]
    assert searching.workers and len(options) == 9
    for option, case, planned in zip(options, cases, unproved, strict=True):
        whole = basis.plan(*case)
        assert figures(planned) == figures(whole)
        assert option.outlook == whole.outlook
        assert option.outlook.seconds == whole.step_seconds
        assert option.outlook.device == max(map(whole.device_bytes, range(4)))
        assert option.outlook.host == sum(plan.footprint.host for plan in whole.plans)
