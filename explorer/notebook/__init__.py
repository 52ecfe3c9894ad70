"""The notebook host: a widget that mounts the front end on a page, as `report` does in a file."""
