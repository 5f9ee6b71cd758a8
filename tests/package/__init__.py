"""The package as a whole: its surface, stored files, documents and command line."""
