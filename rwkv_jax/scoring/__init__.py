"""Scoring texts and files."""
