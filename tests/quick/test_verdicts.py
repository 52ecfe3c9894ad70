"""Which condition a support check is said to have failed on."""

import pytest

from explorer.capture.verdicts import Why, traced


def verbose():
    return False


def small(size):
    return size < 8


def with_a_reason(size):
    return small(size), "why"


def logs_between(size):
    ok = size < 8
    if verbose():
        print(size)
    return ok


def hands_on_a_name(size):
    ok = small(size)
    if verbose():
        print(size)
    return ok


def unpacks(size):
    ok, _ = with_a_reason(size)
    if not ok:  # noqa: SIM103
        return False
    return True


def sets_it_twice(size):
    ok = verbose()
    ok = size < 8
    return ok


def calls_it_for_an_argument(size):
    return isinstance(size, str if verbose() else float)


def guards(size):
    if verbose() or size > 8:  # noqa: SIM103
        return False
    return True


def too_large(size):
    if size > 8:  # noqa: SIM103
        return True
    return False


def overrides(size):
    ok = small(1)
    if too_large(size):
        ok = False
    return ok


def would_override(size):
    ok = small(size)
    if too_large(1):
        ok = False
    return ok


def overrides_on_a_comparison(size):
    ok = small(size)
    if size > 99:
        ok = False
    return ok


def falls_through(size):
    for limit in (2, 4):  # noqa: SIM110
        if size < limit:
            return True
    return False


SMALL = "small (", "`size < 8` does not hold, with size = 16"


@pytest.mark.parametrize(
    ("check", "words"),
    [
        (small, SMALL),
        (hands_on_a_name, SMALL),
        (unpacks, SMALL),
        (would_override, SMALL),
        (overrides, ("too_large (", "returned True because `size > 8` holds, with size = 16")),
        (lambda size: small(1) and small(size), SMALL),
        (logs_between, ("logs_between (", "`size < 8` does not hold, with size = 16")),
        (sets_it_twice, ("sets_it_twice (", "`size < 8` does not hold, with size = 16")),
        (calls_it_for_an_argument, ("calls_it_for_an_argument (", "with size = 16")),
        (guards, ("guards (", "`verbose() or size > 8` holds, with size = 16")),
    ],
)
def test_blame_goes_only_to_the_condition_whose_answer_was_returned(check, words):
    _, reason = traced(lambda: check(16))
    assert reason.established
    assert reason.text.startswith(words[0])
    assert reason.text.endswith(words[1])


@pytest.mark.parametrize("check", [overrides_on_a_comparison, falls_through])
def test_a_no_that_the_source_does_not_settle_is_not_established(check):
    _, reason = traced(lambda: check(16))
    assert not reason.established
    assert reason.text.startswith(check.__name__)


def test_a_check_that_says_yes_has_no_reason():
    assert traced(lambda: logs_between(2)) == (True, Why())
