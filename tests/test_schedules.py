import pytest
from helpers import configure, make_policy

from torchpolicy import UserError


def test_points_from_an_override():
    objective = make_policy("loss.entropy_coeff=[[100,0.01],[200,0]]").objective
    values = [objective.arguments.at(step)["entropy_coeff"] for step in (0, 100, 150, 200, 999)]
    assert values == pytest.approx([0.01, 0.01, 0.005, 0, 0])


@pytest.mark.parametrize("points", ["[[200,0],[100,1]]", "[[0,1],[0,2]]", "[]", "[1,2]", "[[0,a]]"])
def test_bad_points_are_refused(points):
    with pytest.raises(UserError, match=r"loss\.entropy_coeff"):
        configure(f"loss.entropy_coeff={points}")
    with pytest.raises(UserError, match=r"schedule\.factors"):
        configure("schedule=piecewise", f"schedule.factors={points}")


@pytest.mark.parametrize(
    ("overrides", "factors"),
    [
        (["schedule=constant"], [1, 1, 1, 1]),
        (["schedule=linear"], [1, 0.75, 0, 0]),
        (["schedule=cosine", "schedule.final_factor=0.2"], [1, 0.88284, 0.2, 0.2]),
        (["schedule=piecewise", "schedule.factors=[[0,1],[50,0.1]]"], [1, 0.55, 0.1, 0.1]),
    ],
)
def test_learning_rate_schedules(overrides, factors):
    schedule = configure(*overrides).schedule
    assert [schedule.factor(step, 100) for step in (0, 25, 100, 150)] == pytest.approx(
        factors, 1e-4
    )
