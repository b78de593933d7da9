"""Prediction and target to one value per example."""
