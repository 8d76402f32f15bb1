"""Compiled steps and their shapes."""
