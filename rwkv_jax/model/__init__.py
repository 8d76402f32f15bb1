"""The model, as pure functions over pytrees."""
