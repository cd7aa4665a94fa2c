"""The sweep: search spaces, searches, the schedule and the export of results."""
