"""INT8 and float16 conversion of exported graphs."""
