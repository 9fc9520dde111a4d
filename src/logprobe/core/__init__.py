"""What every other package uses: errors and notes, options, statistics and arrays."""
