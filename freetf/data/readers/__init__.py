"""Turns files and datasets into documents. `sources.open_source` is the way in.

Files are read with csv, json and pyarrow rather than `datasets`, whose loaders retype text ("NA"
becomes null, "007" a number, a date a timestamp), hold a whole text or JSON file in memory, and name
no line in their errors.
"""
