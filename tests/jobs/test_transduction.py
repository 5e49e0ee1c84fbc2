from gatework.jobs.transduction import error_rates


def test_error_rates_count_edits_to_the_nearest_answer():
    assert error_rates(["kitten", "ab", ""], [["sitting"], ["xyz", "ab"], ["abc"]]) == (2 / 3, (3 + 0 + 3) / 12)
    assert error_rates([["AH", "B"]], [[["A", "HB"]]]) == (1, 1)
    assert error_rates([""], [[""]]) == (0, 0)
