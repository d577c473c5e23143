"""How long a first call takes: with nothing cached, and in a later process."""
