"""Building, checking and publishing remote-code repos."""
