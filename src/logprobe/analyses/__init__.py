"""Analyses that are built on scores: choices, comparisons, calibration, studies and the head's bias."""
