"""Read home-made logs, whose fields have to be guessed."""
