"""Turns a record into the page that the front end draws. `schema.py` gives the page's shape."""
