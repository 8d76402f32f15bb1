"""What people see while and after the library works."""
