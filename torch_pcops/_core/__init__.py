"""What every operator stands on: the native libraries, argument checks and registration."""
