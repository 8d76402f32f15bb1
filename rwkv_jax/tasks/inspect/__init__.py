"""Looking inside the model, and changing what is there."""
