"""`rawdet compare`: planning, running and scoring experiments."""
