"""One module for each trainer or evaluation tool with a log format of its own."""
