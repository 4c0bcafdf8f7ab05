"""Run directories: their files, logs, provenance and migration."""
