"""Turning files into saved states."""
