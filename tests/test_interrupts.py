import signal

import pytest

from fxsplit.interrupts import signals_deferred

pytestmark = pytest.mark.usefixtures("ctrl_c_raises")


@pytest.mark.parametrize("stops_early", [False, True])
def test_ctrl_c_waits_for_a_safe_point(stops_early):
    reached = []
    with pytest.raises(KeyboardInterrupt), signals_deferred() as deliver:  # noqa: PT012
        signal.raise_signal(signal.SIGINT)
        reached.append("the safe point")
        if stops_early:
            deliver()
        reached.append("the end")
    assert reached == ["the safe point", "the end"][: 2 - stops_early]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
