"""Sampling, beam search and streaming."""
