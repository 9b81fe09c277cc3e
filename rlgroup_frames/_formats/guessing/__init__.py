"""Read users' own logs (the format `table`), whose fields have to be guessed."""
