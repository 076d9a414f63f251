"""What every other part may use: errors, limits, signals, the machine and the cache folder."""
