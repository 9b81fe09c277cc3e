"""Results for people and for other programs: terminal, HTML, charts, JSON and JUnit XML."""
