"""Choosing rows of a corpus by their scores, and describing those scores."""
