"""Resumable work over files."""
