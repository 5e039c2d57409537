"""What every layer uses: paths, patterns, dtypes and the wording of errors."""
