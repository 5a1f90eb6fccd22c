"""The right answers, in float64. They share no code with any backend."""
