"""The rules, one in each file. docs/reference.md explains the notation of their formulas."""
