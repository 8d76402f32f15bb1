"""One loop that owns the device, and the jobs that it runs. It needs no web library."""
