"""Measurements, plots and reports."""
