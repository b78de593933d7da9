"""Users' functions as programs: traced once, compared, and compiled only when they have changed."""
