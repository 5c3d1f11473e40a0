import signal

import pytest

from reticent.interrupts import defer_interrupt


@pytest.mark.parametrize(
    ("signals", "expected_deferred"),
    [
        ([signal.SIGTERM, signal.SIGTERM], True),
        ([signal.SIGTERM, signal.SIGINT], True),
        ([signal.SIGINT, signal.SIGINT], False),
    ],
)
def test_only_a_second_ctrl_c_interrupts_before_the_save(signals, expected_deferred):
    previous_handler = signal.getsignal(signal.SIGTERM)
    is_deferred = False
    with pytest.raises(KeyboardInterrupt), defer_interrupt() as interrupt_event:
        for signal_number in signals:
            signal.raise_signal(signal_number)
        is_deferred = interrupt_event.is_set()
    assert is_deferred == expected_deferred
    assert signal.getsignal(signal.SIGTERM) == previous_handler
