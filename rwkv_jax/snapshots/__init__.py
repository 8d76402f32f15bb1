"""States that know which model made them: saving, storing and comparing."""
