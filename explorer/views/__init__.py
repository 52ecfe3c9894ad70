"""Turns a record into the page that the front end draws: `frontend/page.ts` gives its shape."""
