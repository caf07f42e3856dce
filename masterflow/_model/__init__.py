"""What a user declares: rules, data, schedules, and the layout of the state."""
