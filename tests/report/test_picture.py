from xml.etree import ElementTree

from framework.plan.policies import POLICIES
from framework.plan.profile import Rates
from framework.plan.simulator import simulate
from framework.report.trace import PICTURE, write_trace
from tests.plan.models import planner_of, plans_of, profile_of


def test_a_trace_of_36_blocks_makes_a_small_picture(tmp_path):
    planner, rates = planner_of(profile_of(36), 2, 8), Rates(2e3, 2e3, 4e3, 1e6, peer=2e3)
    programs = [plan.training for plan in plans_of(planner, POLICIES["prefetch"])]
    write_trace(simulate(programs, planner.profile, [rates] * 2), tmp_path)
    svg = (tmp_path / PICTURE).read_text()
    words = {element.text for element in ElementTree.fromstring(svg)}
    assert {"rank 0 compute", "rank 1 optimizer", "rank 1 messages", "backward", "0 s"} <= words
    assert len(svg) < 60_000
