"""Scoring texts and choices."""
