"""Corpora in, tables out."""
