"""The search for a quicker program. It alone in this tower reads findings and claims."""
