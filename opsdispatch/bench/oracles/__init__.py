"""The right answers that a contender must give before it is timed."""
