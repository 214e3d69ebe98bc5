"""What every part of the library uses: types, errors, options, seeds and the progress bar."""
