"""What the objects of a user are: the base classes, their arguments, state and files."""
