"""The viewer: web pages for browsing a store, served only to this machine."""
