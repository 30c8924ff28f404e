"""The public functions. Each checks its arguments, and hands them to a back end on each device."""
