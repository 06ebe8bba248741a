"""The exported helpers, one job in each file."""
