"""Results as files for people: CSV tables and a sweep's HTML page. Users' text stays text."""
