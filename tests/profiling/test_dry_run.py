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
    assert searching.workers and len(options) == 9
    for option in options:
        named = replace(settings, schedule=ScheduleConfig(option.schedule))
        assert figures(option.planned) == figures(basis.plan(named, 4 // option.replicas, option.replicas))
