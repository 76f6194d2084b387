"""What a sweep tries and how it ranks the results. Nothing here trains or schedules."""
