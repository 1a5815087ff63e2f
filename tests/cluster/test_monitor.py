from nbdist.coordinator.monitor import Member
from nbdist.coordinator.placement import Place
from nbdist.protocol.reports import Report


def test_a_rank_is_busy_only_from_being_given_a_task_until_it_reports_the_end():
    member = Member(Place(0, "agent", "host", 0, "cpu", 1, {}), "engine", Report(0))
    seen = [member.busy]
    member.submitted = 7
    for report in (Report(0, ending="ok"), Report(0, task=7), Report(0, task=7, ending="raised")):
        member.report = report
        seen.append(member.busy)
    assert seen == [False, True, True, False]
