"""The `adaptive` front-end: exposure, color, tone mapping and denoising."""
