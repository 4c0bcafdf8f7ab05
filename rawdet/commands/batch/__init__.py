"""Large jobs of `detect` and `eval`: memory cards, crops and sidecars, and Ray clusters."""
