"""From users' files to records."""
