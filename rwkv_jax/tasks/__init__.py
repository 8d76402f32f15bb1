"""What users ask of a model. A task turns a call into requests, and their results into values."""
