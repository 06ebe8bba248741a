"""What a user passes to a constructor: declared arguments, schedules and groups."""
