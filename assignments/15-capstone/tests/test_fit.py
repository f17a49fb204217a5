from judge import built_in


def test_the_plan_keeps_the_rules_and_fits():
    built_in()
