"""Plots and pages, from figures handed to them."""
