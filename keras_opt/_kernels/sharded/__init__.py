"""The passes over variables, or state, that are split among devices."""
