"""What every optimizer shares: absence, groups, counts, schedules and dtypes."""
