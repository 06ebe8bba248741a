"""The wrappers. docs/reference.md explains the notation of their formulas."""
