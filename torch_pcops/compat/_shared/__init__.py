"""What several drop-ins have in common."""
