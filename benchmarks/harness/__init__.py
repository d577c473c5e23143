"""What all families share: jobs and their scheduler, the timer, the results and the pieces of tables."""
