"""A seeded differential test. `python -m differential --help`, from this folder's parent, runs any number of draws."""
