"""Measuring a policy: evaluation, frontier, calibration and audit. Numbers only; `plots` draws them."""
