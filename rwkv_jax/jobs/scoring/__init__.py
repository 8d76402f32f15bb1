"""The job that scores files."""
